// Notices changes to many Python dicts and objects. Between two tokens they have all left the
// processor's caches, and Python would wait for each in turn; this asks for several at once.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace fewbits {

// It holds everything that it saw, so that no address is reused.
class Watch {
 public:
  Watch(nanobind::list dicts, nanobind::list objects) {
    for (nanobind::handle each : dicts) {
      if (!PyDict_Check(each.ptr())) throw nanobind::type_error("only dicts can be watched");
      dicts_.push_back({hold(each.ptr()), PyDict_GET_SIZE(each.ptr())});
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(each.ptr(), &at, &key, &value);) {
        items_.push_back({hold(key), hold(value)});
      }
    }
    for (nanobind::handle each : objects) {
      PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(each.ptr()));
      objects_.push_back({hold(each.ptr()), hold(type), hold(each.attr("__dict__").ptr())});
    }
  }

  // Whether each dict has the very same items, and each object the same class and __dict__.
  bool is_unchanged() const {
    const Item* item = items_.data();
    for (size_t i = 0; i < dicts_.size(); ++i) {
      if (i + 2 * kAhead < dicts_.size()) __builtin_prefetch(dicts_[i + 2 * kAhead].dict);
      if (i + kAhead < dicts_.size()) prefetch_entries(dicts_[i + kAhead]);
      const auto [dict, size] = dicts_[i];
      if (PyDict_GET_SIZE(dict) != size) return false;
      PyObject *key, *value;
      for (Py_ssize_t at = 0, left = size; left > 0; --left, ++item) {
        if (!PyDict_Next(dict, &at, &key, &value)) return false;
        if (key != item->key || value != item->value) return false;
      }
    }
    for (size_t i = 0; i < objects_.size(); ++i) {
      if (i + kAhead < objects_.size()) __builtin_prefetch(objects_[i + kAhead].object);
      const auto [object, type, attributes] = objects_[i];
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != type) return false;
      const nanobind::object now = nanobind::steal(PyObject_GenericGetDict(object, nullptr));
      if (!now.is_valid()) throw nanobind::python_error();
      if (now.ptr() != attributes) return false;
    }
    return true;
  }

 private:
  struct Dict {
    PyObject* dict;
    Py_ssize_t size;
  };
  struct Item {
    PyObject *key, *value;
  };
  struct Object {
    PyObject *object, *type, *attributes;
  };
  static constexpr size_t kAhead = 8;

  static void prefetch_entries(const Dict& each) {
    const auto entries = std::uintptr_t(reinterpret_cast<PyDictObject*>(each.dict)->ma_keys);
    for (Py_ssize_t at = 0; each.size > 0 && at < 96 + 20 * each.size; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(entries + at));
    }
  }

  PyObject* hold(PyObject* object) {
    held_.append(nanobind::handle(object));
    return object;
  }

  nanobind::list held_;
  std::vector<Dict> dicts_;
  std::vector<Item> items_;
  std::vector<Object> objects_;
};

}  // namespace fewbits
