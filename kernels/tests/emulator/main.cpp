// Serves kernel launches over standard input and output; cuda_emulator.py is the other end. Buffers
// and shared memory get allocations of exactly their size, so that AddressSanitizer sees their
// ends.
#include <sys/mman.h>

#include <cstring>

#include <string>
#include <tuple>

#include "kernels.inc"  // includes the real sources, and defines FEWBITS_EACH_KERNEL

using namespace fewbits;

namespace {

void receive(void* to, i64 size) {
  if (size != 0 && i64(std::fread(to, 1, size, stdin)) != size) std::exit(0);
}

i64 receive_number() {
  i64 number;
  receive(&number, sizeof number);
  return number;
}

struct Argument {
  bool is_pointer;
  i64 number;  // for a pointer, how far past a multiple of 16 it lies
  i64 unsent;  // zeros that come before the bytes, and take no memory until written
  std::vector<u8> bytes;
  u8* memory = nullptr;

  i64 size() const { return number + unsent + bytes.size(); }
  void allocate() {
    if (bytes.empty()) return;
    // AddressSanitizer would take seconds to mark gigabytes.
    void* start = unsent == 0 ? std::malloc(size())
                              : mmap(nullptr, size(), PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    memory = static_cast<u8*>(start) + number;
    std::memcpy(memory + unsent, bytes.data(), bytes.size());
  }
  void collect() {
    if (bytes.empty()) return;
    std::memcpy(bytes.data(), memory + unsent, bytes.size());
    if (unsent == 0) return std::free(memory - number);
    munmap(memory - number, size());
  }

  template <class T>
  T as() const {
    if (is_pointer != std::is_pointer_v<T>) fibers::fail("an argument of the wrong kind");
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(memory);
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

template <class Struct>
std::function<void()> with_arguments(void (*kernel)(Struct), Arguments& arguments) {
  std::vector<i64> words;
  for (const Argument& each : arguments) {
    words.push_back(each.is_pointer ? i64(each.memory) : each.number);
  }
  Struct members;
  if (words.size() * sizeof(i64) != sizeof members) fibers::fail("a struct of the wrong size");
  std::memcpy(&members, words.data(), sizeof members);
  return [=] { kernel(members); };
}

// Runs the last few thread blocks of the grid, or all of them.
void run_grid(const std::string& name, Arguments& arguments, int blocks, i64 shared_size,
              bool backwards) {
  for (Argument& argument : arguments) argument.allocate();
#define FEWBITS_BIND(function) \
  if (name == #function) fibers::kernel = with_arguments(function, arguments);
  FEWBITS_EACH_KERNEL(FEWBITS_BIND)
  fibers::backwards = backwards;
  std::vector<u8> shared(shared_size);
  shared_bytes = shared.data();
  for (int i = 0; i < blocks; ++i) {
    blockIdx.x = gridDim.x - blocks + fibers::in_order(i, blocks);
    if (shared_size != 0) std::memset(shared_bytes, 0xff, shared_size);
    fibers::run_block();
  }
  for (Argument& argument : arguments) argument.collect();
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
    const int blocks = receive_number();
    const i64 shared_size = receive_number();
    Arguments arguments(receive_number());
    for (Argument& argument : arguments) {
      argument.is_pointer = receive_number();
      argument.number = receive_number();
      argument.unsent = receive_number();
      argument.bytes.resize(receive_number());
      receive(argument.bytes.data(), argument.bytes.size());
    }
    Arguments again = arguments;
    run_grid(name, arguments, blocks, shared_size, false);
    run_grid(name, again, blocks, shared_size, true);
    for (unsigned i = 0; i < arguments.size(); ++i) {
      if (arguments[i].bytes != again[i].bytes)
        fibers::fail("a race: the order of threads matters");
    }
    for (Argument& argument : arguments) {
      if (argument.bytes.empty()) continue;
      std::fwrite(argument.bytes.data(), 1, argument.bytes.size(), stdout);
    }
    std::fflush(stdout);
  }
}
