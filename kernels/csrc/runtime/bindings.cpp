// The Python module. It takes addresses and sizes and links no torch, so one build serves them all.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "decoder/program.h"
#include "runtime/api.h"
#include "runtime/watch.h"

namespace nb = nanobind;
using namespace fewbits;
using Address = std::uintptr_t;

NB_MODULE(_native, module) {
  module.def("supports", [](int isa) { return supports(Isa(isa)); });
  module.def("set_team_launcher",
             [](Address address) { set_team_launcher(reinterpret_cast<TeamLauncher>(address)); });
  module.def(
      "run", [](int op, int isa, int threads, nb::bytes scheme, int dtype, int bias_dtype, i64 rows,
                i64 cols, i64 batch, Address input, Address output, Address codes, Address scales,
                Address global_scale, Address bias, Address largest, Address key, Address row_ids) {
        if (scheme.size() != sizeof(Scheme) + options_size(Op(op), key != 0)) {
          throw std::invalid_argument("the extension is out of date: reinstall fewbits-kernels");
        }
        Call call{Op(op),
                  Isa(isa),
                  threads,
                  {},
                  DType(dtype),
                  DType(bias_dtype),
                  rows,
                  cols,
                  batch,
                  reinterpret_cast<const void*>(input),
                  reinterpret_cast<void*>(output),
                  reinterpret_cast<u8*>(codes),
                  reinterpret_cast<u8*>(scales),
                  reinterpret_cast<float*>(global_scale),
                  reinterpret_cast<const void*>(bias),
                  reinterpret_cast<u32*>(largest),
                  reinterpret_cast<const i64*>(key),
                  reinterpret_cast<const i64*>(row_ids),
                  {}};
        std::memcpy(&call.scheme, scheme.c_str(), sizeof(Scheme));
        std::memcpy(&call.options, scheme.c_str() + sizeof(Scheme), scheme.size() - sizeof(Scheme));
        nb::gil_scoped_release release;
        run(call);
      });
  module.def("run_decoder", [](nb::bytes fields) {
    decoder::Step step;
    if (fields.size() != sizeof step) {
      throw std::invalid_argument("the extension is out of date: reinstall fewbits-kernels");
    }
    std::memcpy(&step, fields.c_str(), sizeof step);
    nb::gil_scoped_release release;
    decoder::run(step);
  });
  module.def("prefetch", [](nb::bytes addresses) {
    for (size_t at = 0; at + sizeof(void*) <= addresses.size(); at += sizeof(void*)) {
      const void* address;
      std::memcpy(&address, addresses.c_str() + at, sizeof address);
      __builtin_prefetch(address, 0, 2);
    }
  });
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Watch::traverse)}, {}};
  nb::set_leak_warnings(false);  // a server's watch lives until the process ends
  nb::class_<Watch>(module, "Watch", nb::type_slots(slots))
      .def(nb::init<nb::list, nb::list>())
      .def("is_unchanged", &Watch::is_unchanged);
}
