// The GIL, Python references and Python exceptions.
#pragma once

#include "base/torch_api.h"

namespace stagegrad {

class WithGil {
public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

private:
  PyGILState_STATE state_;
};

// Carries the pending Python exception, as the same object, through C++.
[[noreturn]] inline void throw_pending_exception() {
  python_error error;
  error.persist();
  throw error;
}

inline PyObject* checked(PyObject* result) {
  if (!result) {
    throw_pending_exception();
  }
  return result;
}

// An owned reference that may be dropped without the GIL.
struct Decref {
  void operator()(PyObject* object) const {
    WithGil gil;
    Py_DECREF(object);
  }
};
using Object = std::unique_ptr<PyObject, Decref>;

inline Object own(PyObject* result) { return Object(checked(result)); }

inline Object wrap(const Tensor& tensor) {
  return own(THPVariable_Wrap(tensor));
}

inline Object wrap(const Tensors& tensors) {
  Object list = own(PyList_New(tensors.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyList_SET_ITEM(list.get(), i, wrap(tensors[i]).release());
  }
  return list;
}

inline Object wrap(Node& node) {
  return own(autograd::functionToPyObject(node.getptr()));
}

// None becomes an undefined tensor.
inline Tensor unwrap(PyObject* object) {
  if (object == Py_None) {
    return {};
  }
  TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a Tensor, not ",
                   Py_TYPE(object)->tp_name);
  return THPVariable_Unpack(object);
}

inline void append(const Object& list, const Object& item) {
  if (PyList_Append(list.get(), item.get()) < 0) {
    throw_pending_exception();
  }
}

// Returns a new reference to what `make` returns, or null with its error set.
template <class Make> PyObject* to_python(const Make& make) noexcept {
  try {
    return make().release();
  } catch (...) {
    translate_error();
    return nullptr;
  }
}

inline void call_body(Body body, void* argument) {
  if (body(argument) < 0) {
    throw_pending_exception();
  }
}

// Lets Ctrl-C stop a stage without taking the GIL for each node.
class InterruptPoll {
public:
  void restart() { due_ = now_ms() + kPeriodMs; }

  void poll() {
    if (C10_LIKELY(now_ms() < due_)) {
      return;
    }
    WithGil gil;
    if (PyErr_CheckSignals() < 0) {
      throw_pending_exception();
    }
    restart();
  }

private:
  static constexpr int64_t kPeriodMs = 50;

  static int64_t now_ms() {
    timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return int64_t{time.tv_sec} * 1000 + time.tv_nsec / 1000000;
  }

  int64_t due_ = 0;
};

} // namespace stagegrad
