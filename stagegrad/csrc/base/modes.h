// The thread's modes, as a backward pass must see them.
#pragma once

#include "base/torch_api.h"

namespace stagegrad {

class BackwardMode {
public:
  explicit BackwardMode(bool create_graph) {
    // Tensors made in inference mode could not be added to in a later stage.
    if (c10::InferenceMode::is_enabled()) {
      inference_.emplace(false);
    }
    grad_.emplace(create_graph);
    // torch's backward is itself a torch function, so each mode is off inside
    // it.
    if (FunctionModes::stack_len() > 0) {
      function_modes_ = FunctionModes::get_state();
      while (FunctionModes::stack_len() > 0) {
        FunctionModes::pop_stack();
      }
    }
  }
  BackwardMode(const BackwardMode&) = delete;

  ~BackwardMode() {
    if (function_modes_) {
      FunctionModes::set_state(*function_modes_);
    }
  }

private:
  using FunctionModes = at::impl::PythonTorchFunctionTLS;

  std::optional<c10::InferenceMode> inference_;
  std::optional<at::AutoGradMode> grad_;
  std::optional<FunctionModes> function_modes_;
};

} // namespace stagegrad
