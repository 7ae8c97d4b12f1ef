// Serves kernel launches over standard input and output; cuda_emulator.py is the other end. Buffers
// and shared memory get allocations of exactly their size, so that AddressSanitizer sees their ends.
#include <cstring>

#include <string>
#include <tuple>

#include "kernels.inc"  // includes the real sources, and defines FEWBITS_EACH_KERNEL

using namespace fewbits;

namespace {

void receive(void* to, i64 size) {
  if (i64(std::fread(to, 1, size, stdin)) != size) std::exit(0);
}

i64 receive_number() {
  i64 number;
  receive(&number, sizeof number);
  return number;
}

struct Argument {
  bool is_pointer;
  i64 number;  // for a pointer, how far past a multiple of 16 it lies
  std::vector<u8> bytes;

  template <class T>
  T as() {
    if (is_pointer != std::is_pointer_v<T>) fibers::fail("an argument of the wrong kind");
    if constexpr (std::is_pointer_v<T>) {
      return bytes.empty() ? nullptr : reinterpret_cast<T>(bytes.data() + number);
    } else {
      return number;
    }
  }
};
using Arguments = std::vector<Argument>;

template <class... T>
std::function<void()> with_arguments(void (*kernel)(T...), Arguments& arguments) {
  if (arguments.size() != sizeof...(T)) fibers::fail("the wrong number of arguments");
  auto next = arguments.begin();
  const std::tuple<T...> values{(next++)->as<T>()...};
  return [=] { std::apply(kernel, values); };
}

void run_grid(const std::string& name, Arguments& arguments, i64 shared_size, bool backwards) {
  fibers::kernel = nullptr;
#define FEWBITS_BIND(function) \
  if (name == #function) fibers::kernel = with_arguments(function, arguments);
  FEWBITS_EACH_KERNEL(FEWBITS_BIND)
  fibers::backwards = backwards;
  std::vector<u8> shared(shared_size);
  shared_bytes = shared.data();
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = fibers::in_order(i, gridDim.x);
    if (shared_size != 0) std::memset(shared_bytes, 0xff, shared_size);
    fibers::run_block();
  }
}

}  // namespace

int main() {
  fibers::create();
  for (;;) {
    std::string name(receive_number(), ' ');
    receive(name.data(), name.size());
    if (receive_number() != sizeof kConfig) fibers::fail("a config of the wrong size");
    receive(&kConfig, sizeof kConfig);
    gridDim.x = receive_number();
    const i64 shared_size = receive_number();
    Arguments arguments(receive_number());
    for (Argument& argument : arguments) {
      argument.is_pointer = receive_number();
      argument.number = receive_number();
      if (const i64 size = receive_number()) {
        argument.bytes.resize(argument.number + size);
        receive(argument.as<u8*>(), size);
      }
    }
    Arguments again = arguments;
    run_grid(name, arguments, shared_size, false);
    run_grid(name, again, shared_size, true);
    for (unsigned i = 0; i < arguments.size(); ++i) {
      if (arguments[i].bytes != again[i].bytes) fibers::fail("a race: the order of threads matters");
    }
    for (Argument& argument : arguments) {
      if (argument.bytes.empty()) continue;
      std::fwrite(argument.as<u8*>(), 1, argument.bytes.size() - argument.number, stdout);
    }
    std::fflush(stdout);
  }
}
