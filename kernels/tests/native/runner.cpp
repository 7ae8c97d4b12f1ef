// Serves kernel calls over standard input and output; runner.py is the other end. Each buffer gets
// an allocation of exactly its size, so that AddressSanitizer sees any access past it.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "api.h"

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

void launch_team(void (*member)(void*), void* data, unsigned threads, unsigned /*flags*/) {
  std::vector<std::thread> team;
  for (unsigned i = 0; i < threads; ++i) team.emplace_back(member, data);
  for (std::thread& thread : team) thread.join();
}

}  // namespace

int main() {
  set_team_launcher(launch_team);
  for (;;) {
    Call call;
    call.op = Op(receive_number());
    call.isa = Isa(receive_number());
    call.threads = int(receive_number());
    call.dtype = DType(receive_number());
    call.bias_dtype = DType(receive_number());
    call.rows = receive_number();
    call.cols = receive_number();
    call.batch = receive_number();
    receive(&call.scheme, sizeof call.scheme);
    constexpr int kBuffers = 9;
    i64 sizes[kBuffers];
    std::unique_ptr<u8[]> buffers[kBuffers];
    for (int i = 0; i < kBuffers; ++i) {
      if ((sizes[i] = receive_number()) == 0) continue;
      buffers[i].reset(new u8[sizes[i]]);
      receive(buffers[i].get(), sizes[i]);
    }
    call.input = buffers[0].get();
    call.output = buffers[1].get();
    call.codes = buffers[2].get();
    call.scales = buffers[3].get();
    call.global_scale = reinterpret_cast<float*>(buffers[4].get());
    call.bias = buffers[5].get();
    call.largest = reinterpret_cast<u32*>(buffers[6].get());
    call.key = reinterpret_cast<const i64*>(buffers[7].get());
    call.row_ids = reinterpret_cast<const i64*>(buffers[8].get());
    receive(&call.options, options_size(call.op, call.key != nullptr));
    run(call);
    for (int i = 0; i < kBuffers; ++i) {
      if (sizes[i] != 0) std::fwrite(buffers[i].get(), 1, sizes[i], stdout);
    }
    std::fflush(stdout);
  }
}
