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
      dicts_.push_back({hold(each.ptr()), PyDict_GET_SIZE(each.ptr()), version_of(each.ptr())});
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
      if (i + 2 * kAhead < dicts_.size()) prefetch(dicts_[i + 2 * kAhead].dict, 24);
      if (!kHasVersions && i + kAhead < dicts_.size()) prefetch_entries(dicts_[i + kAhead]);
      const auto [dict, size, version] = dicts_[i];
      if (kHasVersions && version_of(dict) == version) {
        item += size;
        continue;
      }
      if (PyDict_GET_SIZE(dict) != size) return false;
      PyObject *key, *value;
      for (Py_ssize_t at = 0, left = size; left > 0; --left, ++item) {
        if (!PyDict_Next(dict, &at, &key, &value)) return false;
        if (key != item->key || value != item->value) return false;
      }
    }
    for (size_t i = 0; i < objects_.size(); ++i) {
      if (i + kAhead < objects_.size()) {
        prefetch(objects_[i + kAhead].object, 8);
        prefetch(objects_[i + kAhead].object, -24);  // where Python keeps an instance's dict
      }
      const auto [object, type, attributes] = objects_[i];
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != type) return false;
      const nanobind::object now = nanobind::steal(PyObject_GenericGetDict(object, nullptr));
      if (!now.is_valid()) throw nanobind::python_error();
      if (now.ptr() != attributes) return false;
    }
    return true;
  }

  // What it holds may lead back to it, so the garbage collector must see that.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Watch>(self)->held_.ptr());
    return 0;
  }

 private:
  struct Dict {
    PyObject* dict;
    Py_ssize_t size;
    std::uint64_t version;
  };
  struct Item {
    PyObject *key, *value;
  };
  struct Object {
    PyObject *object, *type, *attributes;
  };
  static constexpr size_t kAhead = 16;

  // Up to Python 3.11, a dict counts its changes (PEP 509), which spares reading its items.
  static constexpr bool kHasVersions = PY_VERSION_HEX < 0x030c0000;
  static std::uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030c0000
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
    return 0;
#endif
  }

  static void prefetch(const void* base, std::intptr_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::intptr_t(base) + offset));
  }

  static void prefetch_entries(const Dict& each) {
    for (Py_ssize_t at = 0; each.size > 0 && at < 96 + 20 * each.size; at += 64) {
      prefetch(reinterpret_cast<PyDictObject*>(each.dict)->ma_keys, at);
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
