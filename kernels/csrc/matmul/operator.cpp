// The linear operator, plain or grouped by experts: cuts a call into Matmuls and shares them among
// threads. This file is compiled without any instruction set.
#include <cstring>
#include <new>

#include "matmul/matmul.h"
#include "runtime/tasks.h"

namespace fewbits {
namespace {

template <class T>
class Scratch {
 public:
  explicit Scratch(i64 count)
      : data(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data, kAlignment); }
  T* const data;

 private:
  static constexpr std::align_val_t kAlignment{Matmul::kInputAlignment};
};

constexpr i64 size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Gathers Matmuls, and runs them together when they fill a pass.
class Passes {
 public:
  // order lists the output rows, those of one expert together. Null stands for all in turn.
  Passes(const Call& call, i64 height, const i64* order)
      : call_(call),
        weight_{call.scheme,
                call.rows,
                call.cols,
                call.codes,
                call.scales,
                call.global_scale,
                call.options.linear.global_scale_count},
        height_(height),
        order_(order) {}

  // Positions begin to end of the order meet this expert's weight rows.
  void add(i64 begin, i64 end, i64 expert) {
    if (begin == end) return;
    const Linear& options = call_.options.linear;
    const float* input_scale = reinterpret_cast<const float*>(call_.largest);
    if (options.input_scale_count > 1) input_scale += expert;
    // Even shares, so that no weights are decoded for just a few rows.
    const i64 share = round_up(ceil_div(end - begin, ceil_div(end - begin, Matmul::kMaxBatch)), 4);
    for (; begin < end; begin += share) {
      if (count_ == kPassParts || inputs_ >= kPassInputs) run();
      const i64 batch = min(share, end - begin);
      const Matmul matmul(call_.isa, weight_, options.activations, call_.dtype, batch, input_scale);
      parts_[count_++] = {matmul, begin, expert * height_, inputs_, bytes_};
      inputs_ += batch;
      bytes_ += matmul.input_bytes();
    }
  }

  void run() {
    if (count_ == 0) return;
    const Scratch<u8> prepared(bytes_);
    prepare(prepared.data);
    const i64 ranges = ranges_per_part();
    parallel_for(count_ * ranges, call_.threads, [&](i64 task) {
      const Part& part = parts_[task / ranges];
      const i64 multiple = part.matmul.row_multiple(), tiles = ceil_div(height_, multiple);
      const auto edge = [&](i64 range) {
        return part.first_row + min(tiles * range / ranges * multiple, height_);
      };
      part.matmul.multiply(prepared.data + part.offset, edge(task % ranges),
                           edge(task % ranges + 1), output_of(part));
    });
    count_ = inputs_ = bytes_ = 0;
  }

 private:
  struct Part {
    Matmul matmul;
    i64 position, first_row;
    i64 first_input, offset;  // within the pass
  };

  // These bound the scratch memory.
  static constexpr i64 kPassParts = 64, kPassInputs = 512;
  // Enough inputs to pay for waking the threads.
  static constexpr i64 kParallelInputs = 1 << 15;
  // Each task starts with nothing prefetched, so a thread takes its share in long runs.
  static constexpr i64 kRunBytes = 1 << 18;

  void prepare(u8* prepared) const {
    parallel_for(inputs_, inputs_ * call_.cols < kParallelInputs ? 1 : call_.threads, [&](i64 i) {
      const Part* part = parts_;
      while (i >= part->first_input + part->matmul.batch) ++part;
      const i64 index = i - part->first_input, position = part->position + index;
      const i64 row = order_ ? order_[position] / call_.options.linear.outputs_per_input : position;
      const u8* from =
          static_cast<const u8*>(call_.input) + row * call_.cols * size_of(call_.dtype);
      part->matmul.prepare(from, index, prepared + part->offset);
    });
  }

  i64 ranges_per_part() const {
    const i64 bytes = height_ * ceil_div(call_.cols * call_.scheme.element.bits, 8);
    const i64 work = bytes * (count_ + inputs_ / 8);  // eight inputs cost as much as the reading
    const i64 tasks =
        round_up(min<i64>(ceil_div(work, kRunBytes), 32 * call_.threads), call_.threads);
    return ceil_div(tasks, count_);
  }

  MatmulOutput output_of(const Part& part) const {
    MatmulOutput output{call_.output,   call_.dtype, height_,
                        part.first_row, call_.bias,  call_.bias_dtype};
    if (order_ != nullptr) {
      output.row_ids = order_ + part.position;
    } else {
      output.values =
          static_cast<u8*>(call_.output) + part.position * height_ * size_of(call_.dtype);
    }
    return output;
  }

  const Call& call_;
  const PackedWeight weight_;
  const i64 height_;
  const i64* const order_;
  Part parts_[kPassParts];
  i64 count_ = 0, inputs_ = 0, bytes_ = 0;
};

// A row whose expert is out of range gets zeros.
void grouped_linear(const Call& call) {
  const i64 experts = call.options.linear.experts, height = call.rows / experts;
  const Scratch<i64> memory(2 * call.batch + experts + 2);
  i64 *const ids = memory.data, *const order = ids + call.batch, *const starts = order + call.batch;
  std::memset(starts, 0, (experts + 2) * sizeof(i64));
  for (i64 row = 0; row < call.batch; ++row) {
    const i64 id = call.row_ids[row];
    ++starts[ids[row] = id >= 0 && id < experts ? id : experts];
  }
  for (i64 id = 0; id <= experts; ++id) starts[id + 1] += starts[id];
  for (i64 row = call.batch - 1; row >= 0; --row) order[--starts[ids[row]]] = row;

  Passes passes(call, height, order);
  for (i64 id = 0; id < experts; ++id) passes.add(starts[id], starts[id + 1], id);
  passes.run();
  const i64 row_bytes = height * size_of(call.dtype);
  for (i64 position = starts[experts]; position < call.batch; ++position) {
    std::memset(static_cast<u8*>(call.output) + order[position] * row_bytes, 0, row_bytes);
  }
}

}  // namespace

void linear(const Call& call) {
  if (call.options.linear.experts != 0) return grouped_linear(call);
  Passes passes(call, call.rows, nullptr);
  passes.add(0, call.batch, 0);
  passes.run();
}

}  // namespace fewbits
