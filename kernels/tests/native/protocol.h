// How runner.py sends a call. The answer is the new contents of the buffers, in order.
#pragma once

#include "runtime/api.h"

namespace fewbits {

// receive(to, size) and send(from, size) move bytes, and allocate(size) makes room for a buffer.
template <class Receive, class Allocate, class Run, class Send>
void serve_call(Receive receive, Allocate allocate, Run run, Send send) {
  const auto number = [&] {
    i64 value;
    receive(&value, sizeof value);
    return value;
  };
  Call call;
  call.op = Op(number());
  call.isa = Isa(number());
  call.threads = int(number());
  call.dtype = DType(number());
  call.bias_dtype = DType(number());
  call.rows = number();
  call.cols = number();
  call.batch = number();
  receive(&call.scheme, sizeof call.scheme);
  constexpr int kBuffers = 9;
  i64 sizes[kBuffers];  // a size of -n stands for the addresses of the n buffers that follow
  i64* listed_sizes[kBuffers] = {};
  u8* buffers[kBuffers] = {};
  for (int i = 0; i < kBuffers; ++i) {
    if ((sizes[i] = number()) > 0) receive(buffers[i] = allocate(sizes[i]), sizes[i]);
    if (sizes[i] >= 0) continue;
    u8** listed = reinterpret_cast<u8**>(buffers[i] = allocate(-sizes[i] * sizeof(u8*)));
    listed_sizes[i] = reinterpret_cast<i64*>(allocate(-sizes[i] * sizeof(i64)));
    for (i64 j = 0; j < -sizes[i]; ++j) {
      const i64 size = listed_sizes[i][j] = number();
      receive(listed[j] = allocate(size), size);
    }
  }
  call.input = buffers[0];
  call.output = buffers[1];
  call.codes = buffers[2];
  call.scales = buffers[3];
  call.global_scale = reinterpret_cast<float*>(buffers[4]);
  call.bias = buffers[5];
  call.largest = reinterpret_cast<u32*>(buffers[6]);
  call.key = reinterpret_cast<const i64*>(buffers[7]);
  call.row_ids = reinterpret_cast<const i64*>(buffers[8]);
  receive(&call.options, options_size(call.op, call.key != nullptr));
  run(call);
  for (int i = 0; i < kBuffers; ++i) {
    if (sizes[i] > 0) send(buffers[i], sizes[i]);
    for (i64 j = 0; j < -sizes[i]; ++j) {
      send(reinterpret_cast<u8**>(buffers[i])[j], listed_sizes[i][j]);
    }
  }
}

}  // namespace fewbits
