// One interface to packed and unquantized weights: prepare each input row, then multiply in pieces.
#pragma once

#include <optional>

#include "decoder/dense.h"
#include "decoder/program.h"
#include "decoder/team.h"

namespace fewbits::decoder {
namespace {

// Long enough to stream from memory, and short enough to even out the threads.
constexpr i64 kTaskBytes = 256 << 10;

// With a local type, the linker cannot exchange std::optional's code between instruction sets.
struct LocalMatmul : Matmul {
  using Matmul::Matmul;
};

class Linear {
 public:
  // input is room for input_bytes().
  Linear(const Step& step, const Weight& weight, i64 batch, u8* input = nullptr, i64 expert = 0)
      : weight_(weight), batch_(batch), input_(input) {
    if (weight.unquantized.data != nullptr) return;
    // The exact kernels are fastest with bf16, which is also what such a model gives them.
    const bool narrows =
        step.dtype == DType::kBFloat16 && weight.activations == Activations::kExact;
    matmul_.emplace(step.isa, weight.packed, weight.activations,
                    narrows ? step.dtype : DType::kFloat32, batch,
                    weight.input_scales + (weight.input_scale_count > 1 ? expert : 0));
  }

  i64 rows() const { return weight_.packed.rows; }
  i64 cols() const { return weight_.packed.cols; }
  i64 input_bytes() const {
    return matmul_ ? matmul_->input_bytes()
                   : round_up(batch_ * cols() * 4, Matmul::kInputAlignment);
  }
  // Threads should not write to one cache line.
  i64 row_multiple() const { return round_up(16, matmul_ ? matmul_->row_multiple() : 1); }
  i64 row_bytes() const {
    if (matmul_) return packed_bytes(cols(), int(weight_.packed.scheme.element.bits));
    return cols() * (weight_.unquantized.dtype == DType::kFloat32 ? 4 : 2);
  }

  // If the other's prepared input serves this one too, prepare has nothing left to do.
  void share_input_of(const Linear& other) {
    if (matmul_ ? other.matmul_ && matmul_->shares_input_with(*other.matmul_) : !other.matmul_) {
      input_ = other.input_;
      is_sharing_ = true;
    }
  }

  // scratch is room for a row.
  void prepare(const float* row, i64 index, float* scratch) const {
    if (is_sharing_) return;
    if (!matmul_) {
      std::memcpy(input_ + index * cols() * 4, row, cols() * 4);
    } else if (matmul_->dtype == DType::kFloat32) {
      matmul_->prepare(row, index, input_);
    } else {
      narrow_row(row, cols(), scratch, matmul_->dtype, 0);
      matmul_->prepare(scratch, index, input_);
    }
  }

  // The product with weight row first + r goes to column r, for each r in the range.
  void multiply(Range range, Rows out, i64 first = 0) const {
    if (range.size() <= 0) return;
    const i64 begin = first + range.begin;
    if (matmul_) {
      const MatmulOutput output{out.data, DType::kFloat32,   out.stride,
                                first,    weight_.bias.data, weight_.bias.dtype};
      return matmul_->multiply(input_, begin, first + range.end, output);
    }
    const Floats &matrix = weight_.unquantized, &bias = weight_.bias;
    const Rows x{reinterpret_cast<float*>(input_), cols()}, to = out.from(0, range.begin);
    dot_rows(matrix.data, matrix.dtype, begin, range.size(), cols(), x, batch_, to);
    for (i64 i = 0; i < batch_ && bias.data != nullptr; ++i) {
      add_row(bias.data, bias.dtype, begin, range.size(), 1, to[i]);
    }
  }

  // What multiply reads first.
  Bytes bytes_of(Range range) const {
    const void* data = matmul_ ? weight_.packed.codes : weight_.unquantized.data;
    return {static_cast<const u8*>(data) + range.begin * row_bytes(), range.size() * row_bytes()};
  }

 private:
  const Weight& weight_;
  i64 batch_;
  u8* input_;
  std::optional<LocalMatmul> matmul_;
  bool is_sharing_ = false;
};

// Cuts weight rows into tasks: the same number for each thread, if there are enough rows.
struct Parts {
  // Each of the rows stands for copies of the linear's.
  Parts(const Linear& linear, i64 rows, i64 copies, i64 threads)
      : rows(rows),
        unit(linear.row_multiple()),
        count(min(threads * ceil_div(rows * copies * linear.row_bytes(), threads * kTaskBytes),
                  ceil_div(rows, unit))) {}
  Range operator[](i64 index) const { return part_of(rows, index, count, unit); }

  i64 rows, unit, count;
};

// Dequantizes one row of a weight.
void read_row(const Step& step, const Weight& weight, i64 row, float* to) {
  const PackedWeight& packed = weight.packed;
  if (const Floats& matrix = weight.unquantized; matrix.data != nullptr) {
    return widen_row(matrix.data, matrix.dtype, row * packed.cols, packed.cols, to);
  }
  const Scheme& scheme = packed.scheme;
  const i64 scale_bytes = ceil_div(packed.cols, min(scheme.block_cols, packed.cols)) *
                          (scheme.scale_kind == ScaleKind::kFloat32 ? 4 : 1);
  Call call{};
  call.op = fewbits::Op::kDequantize;
  call.isa = step.isa;
  call.threads = 1;
  call.scheme = scheme;
  call.dtype = DType::kFloat32;
  call.rows = 1;
  call.cols = packed.cols;
  call.output = to;
  call.codes =
      const_cast<u8*>(packed.codes) + row * packed_bytes(packed.cols, int(scheme.element.bits));
  call.scales = const_cast<u8*>(packed.scales) + row / scheme.block_rows * scale_bytes;
  if (packed.global_scales != nullptr) {
    call.global_scale =
        const_cast<float*>(packed.global_scales) + row / (packed.rows / packed.global_scale_count);
  }
  fewbits::run(call);
}

}  // namespace
}  // namespace fewbits::decoder
