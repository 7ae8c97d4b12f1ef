// A language model as a list of ops, and one call of it. _decoder/ops.py says what each op
// computes, _decoder/structs.py packs these fields in this order, and Python has checked every
// size.
#pragma once

#include "matmul/matmul.h"

namespace fewbits::decoder {

// Unquantized values, or null.
struct Floats {
  const void* data;
  DType dtype;
};

struct Weight {
  PackedWeight packed;  // an unquantized weight has only its rows and cols here
  Floats unquantized, bias;
  Activations activations;
  int input_scale_count;  // none, one, or one for each expert
  const float* input_scales;
};

struct Norm {
  Floats weight;
  float epsilon;
};

struct Embed {
  Weight table;
};
struct Attention {
  Norm norm;
  Weight query, key, value, output;
  Norm query_norm, key_norm;
  i64 window;
  float scale;
};
struct FeedForward {
  Norm norm;
  Weight gate, up, down;
};
struct Experts {
  Norm norm;
  Weight router, gate_up, down;
  i64 top_k, normalize;
};
struct Logits {
  Norm norm;
  Weight head;
};

// An op, as the address of one of the structs above.
struct Op {
  enum class Kind : i64 { kEmbed, kAttention, kFeedForward, kExperts, kLogits } kind;
  const void* fields;
};

struct Cache {
  void *keys, *values;
  i64 capacity, origin;
};

// The tokens of all sequences are numbered in order, and a call runs those from begin to end.
struct Step {
  Isa isa;
  int threads;
  DType dtype;  // of the caches and the logits
  float amplitude;
  const Op* ops;
  i64 op_count, head_dim;
  const Cache* caches;
  i64 length, past, keep, begin, end;
  const i64* tokens;
  const i64* positions;
  i64 positions_stride;  // zero if the sequences share them
  const u8* mask;        // or null
  const float* frequencies;
  void* logits;
};

// Throws std::out_of_range for a token that the embedding lacks.
void run(const Step& step);

// decoder.cpp is compiled once for each of these.
void run_scalar(const Step& step);
void run_neon(const Step& step);
void run_avx2(const Step& step);
void run_avx512(const Step& step);

}  // namespace fewbits::decoder
