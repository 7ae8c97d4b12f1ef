// encode and decode: one code for each element, in one byte or two.
#include "codes.cuh"
#include "stream.cuh"
#include "threads.cuh"

namespace fewbits {
namespace {

FEWBITS_INLINE int code_size() { return code_bits() <= 8 ? 1 : 2; }
FEWBITS_INLINE bool is_e8m0() { return kConfig.scheme.element.mantissa_bits == 0; }

// The codes of two values, each in a byte or two of its own.
FEWBITS_INLINE u32 encode_two(u32 low, u32 high, const u32* noise) {
  const Format format = kConfig.scheme.element;
  const int spacing = 8 * code_size();
  if (kConfig.stochastic) {
    return encode_stochastic(low, noise[0], format) | encode_stochastic(high, noise[1], format)
                                                          << spacing;
  }
  if (is_e8m0()) return encode_e8m0(low) | encode_e8m0(high) << spacing;
  const auto sign_and_nan = [&](u32 bits) {
    return sign_code(bits, format) | ((bits & kMagnitude) > kInfinity ? format.nan_code : 0);
  };
  const auto number = [](u32 bits) { return min(bits & kMagnitude, kInfinity); };
  return magnitude_codes(number(low), number(high), spacing) | sign_and_nan(low) |
         sign_and_nan(high) << spacing;
}

}  // namespace

FEWBITS_KERNEL encode_values(const u8* __restrict__ x, u8* __restrict__ codes, u32* largest,
                             const i64* key, i64 host_key, i64 count) {
  const int size = code_size();
  const Stream stream(Purpose::kRounding, key, host_key);
  u32 top = 0;
  for (i64 first = 16 * grid_thread(); first < count; first += 16 * grid_threads()) {
    Values<16> values;
    values.load(x, first, count - first);
    top = max(top, values.largest_magnitude());
    u32 words[8] = {}, noise[16];
    if (kConfig.stochastic) stream.words<16>(0, first, true, noise);
    FEWBITS_UNROLL
    for (int i = 0; i < 16; i += 2) {
      put_field(words, 8 * size * i, 16 * size,
                encode_two(values.bits(i), values.bits(i + 1), noise + i));
    }
    store_bytes(codes + first * size, 16 * size, (count - first) * size, size, words);
  }
  raise_to(largest, top);
}

FEWBITS_KERNEL decode_values(const u8* __restrict__ codes, u8* __restrict__ out, u32* largest,
                             i64 count) {
  const int size = code_size();
  u32 top = 0;
  for (i64 first = 16 * grid_thread(); first < count; first += 16 * grid_threads()) {
    u32 words[8];
    load_bytes(codes + first * size, 16 * size, (count - first) * size, size, words);
    float values[16];
    FEWBITS_UNROLL
    for (int i = 0; i < 16; ++i) {
      const u32 code = field_on_top(words, 8 * size * i, 8 * size) >> (32 - 8 * size);
      top = max(top, code);
      values[i] = is_e8m0() ? decode_e8m0(code) : decode(code, kConfig.scheme.element);
    }
    store_values<16>(out, first, count - first, values);
  }
  raise_to(largest, top);
}

}  // namespace fewbits
