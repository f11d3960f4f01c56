// Looking at a built-in node from Python, without leaving a trace on it.
//
// From torch 2.13 a node keeps its Python wrapper for life, and a chain of such
// nodes is freed by recursion, which overflows the stack on a deep graph. A
// view has the wrapper's methods and attributes, but the node knows nothing of
// it.
#pragma once

#include "base/python.h"
#include "nodes/kinds.h"

namespace stagegrad {

class PythonViews {
public:
  // A Python node has its wrapper anyway. These need the GIL.
  static Object of(Node& node) {
    if (Kinds::of(node).traits & PYTHON) {
      return wrap(node);
    }
    PyTypeObject* type = type_for(node);
    Object view = own(type->tp_alloc(type, 0));
    new (&pointer_in(view.get())) NodePtr(node.getptr());
    return view;
  }

  static PyTypeObject* type_for(Node& node) {
    static auto& types = *new std::unordered_map<std::type_index, PyObject*>();
    auto found = types.find(typeid(node));
    if (found == types.end()) {
      const PyTypeObject* real = Py_TYPE(wrap(node).get());
      PyType_Slot slots[] = {{Py_tp_getset, real->tp_getset},
                             {Py_tp_methods, real->tp_methods},
                             {Py_tp_dealloc, reinterpret_cast<void*>(&destroy)},
                             {0, nullptr}};
      // The type may keep the name's address, so the name is never freed.
      const auto* name = new std::string(c10::str("stagegrad.", real->tp_name));
      PyType_Spec spec{name->c_str(), sizeof(autograd::THPCppFunction), 0,
                       Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                       slots};
      found =
          types.emplace(typeid(node), checked(PyType_FromSpec(&spec))).first;
    }
    return reinterpret_cast<PyTypeObject*>(found->second);
  }

private:
  static NodePtr& pointer_in(PyObject* view) {
    return reinterpret_cast<autograd::THPCppFunction*>(view)->cdata;
  }

  static void destroy(PyObject* view) {
    PyTypeObject* type = Py_TYPE(view);
    pointer_in(view).~NodePtr();
    type->tp_free(view);
    Py_DECREF(type);
  }
};

} // namespace stagegrad
