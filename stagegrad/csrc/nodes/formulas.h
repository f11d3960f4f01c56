// The built-in nodes that are worth splitting, and what each gradient reads.
//
// Note [Twins]
// A split matmul cannot simply be run twice. Each run would unpack both
// operands, but a checkpoint allows one unpack, and the weight may have been
// updated since the first run. So the operands are unpacked once, and each run
// calls a twin: a private node of the same class with the same settings, only
// the edges that are due and only the operands that they read. torch's own
// formula does the work, and the graph's node is never written to.
#pragma once

#include <typeindex>

#include "base/torch_api.h"

namespace stagegrad {

// A bit per outgoing edge.
using EdgeSet = uint32_t;

struct OperandUse {
  EdgeSet readers;   // the gradients that read its values
  bool always_shape; // whether the other gradients need its shape
};

class Formula {
public:
  virtual ~Formula() = default;
  virtual NodePtr make_twin() const = 0;
  virtual void copy_settings(Node& from, Node& to) const = 0;
  virtual SavedVariable& operand(Node& node, size_t index) const = 0;
  // False if this torch gives the class a field that is not listed here.
  virtual bool lists_every_field(Node& node) const = 0;

  // The edges whose gradients read an operand, as a bias's does not.
  EdgeSet operand_edges() const {
    EdgeSet edges = 0;
    for (const OperandUse& use : uses) {
      edges |= use.readers;
    }
    return edges;
  }

  size_t index = 0;
  uint32_t traits = HEAVY;
  std::vector<OperandUse> uses;
};

template <class T> struct Operand {
  SavedVariable T::* member;
  EdgeSet readers;
  bool always_shape = false;
};

template <class T, class... Settings> class FormulaOf final : public Formula {
public:
  FormulaOf(std::vector<Operand<T>> operands, Settings T::*... settings)
      : operands_(std::move(operands)), settings_(settings...) {
    for (const auto& operand : operands_) {
      uses.push_back({operand.readers, operand.always_shape});
    }
  }

  NodePtr make_twin() const override { return make_node<T>(uint64_t{0}); }

  void copy_settings(Node& from, Node& to) const override {
    std::apply(
        [&](auto... setting) {
          ((static_cast<T&>(to).*setting = static_cast<T&>(from).*setting),
           ...);
        },
        settings_);
  }

  SavedVariable& operand(Node& node, size_t index) const override {
    return static_cast<T&>(node).*operands_[index].member;
  }

  bool lists_every_field(Node& node) const override {
    T& typed = static_cast<T&>(node);
    std::vector<std::array<size_t, 3>> fields{{sizeof(T), 0, alignof(T)}};
    const auto list = [&](auto& field) {
      const size_t offset = reinterpret_cast<uintptr_t>(&field) -
                            reinterpret_cast<uintptr_t>(&typed);
      fields.push_back({offset, sizeof(field),
                        alignof(std::remove_reference_t<decltype(field)>)});
    };
    std::apply([&](auto... setting) { (list(typed.*setting), ...); },
               settings_);
    for (const auto& operand : operands_) {
      list(typed.*operand.member);
    }
    std::sort(fields.begin(), fields.end());
    size_t end = sizeof(Node);
    for (const auto& [offset, size, alignment] : fields) {
      if (offset >= end + alignment) {
        return false;
      }
      end = offset + size;
    }
    return true;
  }

private:
  std::vector<Operand<T>> operands_;
  std::tuple<Settings T::*...> settings_;
};

// The readers follow torch's derivatives.yaml. Edges are numbered as the
// operator's tensor arguments are.
class Formulas {
public:
  static const Formulas& get() {
    static const auto* formulas = new Formulas();
    return *formulas;
  }

  const Formula* find(Node& node) const {
    const auto found = by_type_.find(typeid(node));
    return found != by_type_.end() && found->second->lists_every_field(node)
               ? found->second.get()
               : nullptr;
  }

  size_t size() const { return by_type_.size(); }

private:
  static constexpr EdgeSet E0 = 1, E1 = 2, E2 = 4;

  template <class T, class... Settings>
  Formula& add(std::vector<Operand<T>> operands, Settings T::*... settings) {
    auto& formula = by_type_[typeid(T)];
    formula = std::make_unique<FormulaOf<T, Settings...>>(std::move(operands),
                                                          settings...);
    formula->index = by_type_.size() - 1;
    return *formula;
  }

  template <class T> void add_mm(std::vector<Operand<T>> operands) {
    add<T>(std::move(operands), &T::self_layout, &T::self_sym_sizes,
           &T::self_sym_strides, &T::mat2_layout, &T::mat2_sym_sizes,
           &T::mat2_sym_strides);
  }

  template <class T, class... More> void add_convolution(More T::*... more) {
    add<T>({{&T::input_, E1, true}, {&T::weight_, E0, true}}, &T::stride,
           &T::padding, &T::dilation, &T::transposed, &T::output_padding,
           &T::groups, more...)
        .traits |= BIAS_FOLLOWS;
  }

  Formulas() {
    namespace nodes = autograd::generated;
    {
      using T = nodes::MmBackward0;
      add_mm<T>({{&T::self_, E1}, {&T::mat2_, E0}});
    }
    {
      using T = nodes::GroupedMmBackward0;
      add_mm<T>({{&T::self_, E1}, {&T::mat2_, E0}, {&T::offs_, E0 | E1}});
    }
    {
      using T = nodes::AddmmBackward0;
      add<T>({{&T::mat1_, E2}, {&T::mat2_, E1}}, &T::alpha, &T::beta,
             &T::mat1_layout, &T::mat1_sym_sizes, &T::mat1_sym_strides,
             &T::mat2_layout, &T::mat2_sym_sizes, &T::mat2_sym_strides);
    }
    {
      using T = nodes::SparseAddmmBackward0;
      add<T>({{&T::mat1_, E1 | E2}, {&T::mat2_, E1}}, &T::alpha, &T::beta,
             &T::mat2_layout, &T::mat2_sym_sizes, &T::mat2_sym_strides);
    }
    {
      using T = nodes::BmmBackward0;
      add<T>({{&T::self_, E1}, {&T::mat2_, E0}});
    }
    {
      using T = nodes::BaddbmmBackward0;
      add<T>({{&T::batch1_, E2}, {&T::batch2_, E1}}, &T::alpha, &T::beta);
    }
    {
      using T = nodes::AddbmmBackward0;
      add<T>({{&T::batch1_, E2}, {&T::batch2_, E1}}, &T::alpha, &T::beta,
             &T::batch1_sym_argsize_0, &T::batch1_sym_argsize_1,
             &T::batch2_sym_argsize_2);
    }
    {
      using T = nodes::MvBackward0;
      add<T>({{&T::self_, E1}, {&T::vec_, E0}});
    }
    {
      using T = nodes::AddmvBackward0;
      add<T>({{&T::mat_, E2}, {&T::vec_, E1}}, &T::alpha, &T::beta);
    }
    {
      using T = nodes::LinearBackward0;
      add<T>({{&T::input_, E1, true}, {&T::weight_, E0, true}});
    }
    {
      using T = nodes::MatmulBackward0;
      add<T>({{&T::self_, E1, true}, {&T::other_, E0, true}});
    }
    {
      using T = nodes::TrilinearBackward0;
      add<T>({{&T::i1_, E1 | E2}, {&T::i2_, E0 | E2}, {&T::i3_, E0 | E1}},
             &T::expand1, &T::expand2, &T::expand3, &T::sumdim);
    }
    add_convolution<nodes::ConvolutionBackward0>(
        &nodes::ConvolutionBackward0::bias_sym_sizes_opt);
    add_convolution<nodes::ConvolutionBackward1>(
        &nodes::ConvolutionBackward1::bias_sym_sizes_opt);
    add_convolution<nodes::ConvolutionOverrideableBackward0>();
  }

  std::unordered_map<std::type_index, std::unique_ptr<Formula>> by_type_;
};

} // namespace stagegrad
