// The tensors that a node of any class has saved.
//
// torch has no way to list them. But each built-in class has a Python attribute
// `_raw_saved_*` per saved tensor, which gives its address. So one node of each
// class is asked, and tells where they lie in all the others.
#pragma once

#include "nodes/python_views.h"

namespace stagegrad {

// Saves a tensor as it is, even if the caller has saved-tensor hooks on.
inline SavedVariable save_unhooked(const Tensor& tensor) {
  const bool was_tracing = at::SavedTensorDefaultHooks::set_tracing(true);
  const auto restore = c10::make_scope_exit(
      [&] { at::SavedTensorDefaultHooks::set_tracing(was_tracing); });
  return SavedVariable(tensor, /*is_output=*/false);
}

// Holds the GIL if the node is a Python one, whose list Python may change.
class SavedList {
public:
  explicit SavedList(Node& outer) : node(unwrapped(outer)) {
    const Kind& kind = Kinds::of(node);
    if (kind.traits & PYTHON) {
      gil_.emplace();
      context = wrap(node);
      auto& function = *reinterpret_cast<THPFunction*>(context.get());
      for (SavedVariable& variable : function.saved_variables) {
        variables.push_back(&variable);
      }
    } else if (kind.formula) {
      for (size_t i = 0; i < kind.formula->uses.size(); ++i) {
        variables.push_back(&kind.formula->operand(node, i));
      }
    } else if (!(kind.traits & STATELESS)) {
      read_fields(kind);
    }
  }

  // Whether a checkpoint or an offloader may hold one of the node's tensors.
  bool hides_some() const {
    return is_unknown_ ||
           std::any_of(variables.begin(), variables.end(),
                       [](const auto* saved) { return saved->has_hooks(); });
  }

  // The tensors on a Function's `ctx`, also inside containers and plain
  // objects.
  Tensors attributes() const {
    Tensors found;
    if (context) {
      find_tensors(own(PyObject_GenericGetDict(context.get(), nullptr)).get(),
                   /*depth=*/3, found);
    }
    return found;
  }

private:
  std::optional<WithGil> gil_;
  bool is_unknown_ = false;

public:
  Node& node;
  Object context; // null unless the node is a Python one
  c10::SmallVector<SavedVariable*, 8> variables;

private:
  struct Fields {
    std::vector<ptrdiff_t> offsets;
    std::vector<const PyGetSetDef*> lists; // whose tensors lie elsewhere
    bool is_unknown = false;
  };

  void read_fields(const Kind& kind) {
    static thread_local std::unordered_map<const Kind*, Fields> known;
    auto found = known.find(&kind);
    if (found == known.end()) {
      found = known.emplace(&kind, find_fields()).first;
    }
    const Fields& fields = found->second;
    is_unknown_ = fields.is_unknown;
    for (const ptrdiff_t offset : fields.offsets) {
      variables.push_back(reinterpret_cast<SavedVariable*>(
          reinterpret_cast<char*>(&node) + offset));
    }
    for (const PyGetSetDef* attribute : fields.lists) {
      WithGil gil;
      const Object list = read(*attribute);
      for (Py_ssize_t i = 0; list && i < PyTuple_GET_SIZE(list.get()); ++i) {
        variables.push_back(address_in(PyTuple_GET_ITEM(list.get(), i)));
      }
    }
  }

  Fields find_fields() const {
    WithGil gil;
    Fields fields;
    const PyTypeObject* type = PythonViews::type_for(node);
    // Foreach operators and C++ Functions show none of their tensors.
    fields.is_unknown = std::strstr(type->tp_name, "CppFunction") != nullptr;
    for (auto* attribute = type->tp_getset; attribute->name; ++attribute) {
      if (std::string_view(attribute->name).rfind("_raw_saved_", 0) != 0) {
        continue;
      }
      const Object value = read(*attribute);
      if (!value || PyTuple_Check(value.get())) {
        fields.lists.push_back(attribute);
        continue;
      }
      const ptrdiff_t offset =
          reinterpret_cast<char*>(address_in(value.get())) -
          reinterpret_cast<char*>(&node);
      TORCH_CHECK(offset >= ptrdiff_t{sizeof(Node)} && offset < kLargestNode,
                  "torch's nodes are not laid out as in the headers that "
                  "stagegrad was built with. Reinstall stagegrad.");
      fields.offsets.push_back(offset);
    }
    return fields;
  }

  static void find_tensors(PyObject* value, int depth, Tensors& found) {
    if (PyObject_TypeCheck(value,
                           reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      found.push_back(THPVariable_Unpack(value));
    } else if (depth > 0 && PyDict_Check(value)) {
      PyObject* item;
      for (Py_ssize_t at = 0; PyDict_Next(value, &at, nullptr, &item);) {
        find_tensors(item, depth - 1, found);
      }
    } else if (depth > 0 && Py_TYPE(value)->tp_dictoffset != 0 &&
               !PyCallable_Check(value) && !PyModule_Check(value)) {
      find_tensors(own(PyObject_GenericGetDict(value, nullptr)).get(), depth,
                   found);
    } else if (depth > 0 && (PyList_Check(value) || PyTuple_Check(value))) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        find_tensors(PySequence_Fast_GET_ITEM(value, i), depth - 1, found);
      }
    }
  }

  // Null for a list of tensors that has been released.
  Object read(const PyGetSetDef& attribute) const {
    Object value(attribute.get(PythonViews::of(node).get(), attribute.closure));
    if (!value) {
      PyErr_Clear();
    }
    return value;
  }

  static SavedVariable* address_in(PyObject* saved_tensor) {
    return static_cast<SavedVariable*>(
        reinterpret_cast<pybind11::detail::instance*>(saved_tensor)
            ->simple_value_holder[0]);
  }

  static constexpr ptrdiff_t kLargestNode = 1 << 14;
};

} // namespace stagegrad
