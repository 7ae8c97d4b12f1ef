// How runner.py sends a call of the decoder. The answer is the new contents of the buffers.
#pragma once

#include <cstring>
#include <vector>

#include "decoder/program.h"

namespace fewbits {

// The first buffer is the Step. It and the tables hold the sender's addresses, which are moved.
template <class Receive, class Allocate, class Send>
void serve_decoder(Receive receive, Allocate allocate, Send send) {
  struct Buffer {
    i64 address, size, is_table;
  };
  i64 count;
  receive(&count, sizeof count);
  std::vector<Buffer> buffers(count);
  std::vector<u8*> copies;
  for (Buffer& each : buffers) {
    receive(&each, sizeof each);
    receive(copies.emplace_back(allocate(each.size)), each.size);
  }
  for (i64 i = 0; i < count; ++i) {
    for (i64 at = 0; buffers[i].is_table && at < buffers[i].size; at += 8) {
      i64 word;
      std::memcpy(&word, copies[i] + at, 8);
      for (i64 j = 1; j < count; ++j) {
        if (word < buffers[j].address || word >= buffers[j].address + buffers[j].size) continue;
        const u8* moved = copies[j] + (word - buffers[j].address);
        std::memcpy(copies[i] + at, &moved, 8);
      }
    }
  }
  decoder::run(*reinterpret_cast<const decoder::Step*>(copies[0]));
  for (i64 i = 0; i < count; ++i) {
    if (!buffers[i].is_table) send(copies[i], buffers[i].size);
  }
}

}  // namespace fewbits
