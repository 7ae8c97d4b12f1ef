// Serves kernel calls over standard input and output; runner.py is the other end. Each buffer gets
// an allocation of exactly its size, so that AddressSanitizer sees any access past it.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "decoder_protocol.h"
#include "protocol.h"
#include "runtime/subnormals.h"

using namespace fewbits;

namespace {

void receive(void* to, i64 size) {
  if (i64(std::fread(to, 1, size, stdin)) != size) std::exit(0);
}

void send(const void* from, i64 size) { std::fwrite(from, 1, size, stdout); }

void launch_team(void (*member)(void*), void* data, unsigned threads, unsigned /*flags*/) {
  std::vector<std::thread> team;
  for (unsigned i = 0; i < threads; ++i) team.emplace_back(member, data);
  for (std::thread& thread : team) thread.join();
}

}  // namespace

int main() {
  const FlushMode mode(FlushMode::kFlush);  // which must change no result
  set_team_launcher(launch_team);
  for (;;) {
    std::vector<std::unique_ptr<u8[]>> buffers;
    const auto allocate = [&](i64 size) { return buffers.emplace_back(new u8[size]).get(); };
    if (const int first = std::getchar(); first == 'D') {  // which is no op's number
      serve_decoder(receive, allocate, send);
    } else {
      std::ungetc(first, stdin);
      serve_call(receive, allocate, run, send);
    }
    std::fflush(stdout);
  }
}
