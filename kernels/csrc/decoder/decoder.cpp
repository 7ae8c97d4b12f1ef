// Runs a list of ops inside one parallel region. It is compiled once for each instruction set.
#include FEWBITS_ISA_HEADER

#include "decoder/attention.h"
#include "decoder/feed_forward.h"

namespace fewbits::decoder {
namespace {

// Also finds each token's rotary angles, which all layers share.
void run_op(Worker& worker, const Embed& op) {
  const Step& step = worker.step;
  worker.for_rows(worker.rows, [&](i64 row) {
    const i64 token = worker.space.tokens.begin + row, half = step.head_dim / 2;
    read_row(step, op.table, step.tokens[token], worker.stream()[row]);
    const i64 at = token / step.length * step.positions_stride + token % step.length;
    float* angles = worker.space.angles.rows(step.head_dim)[row];
    for (i64 i = 0; i < half; ++i) {
      const float angle = float(step.positions[at]) * step.frequencies[i];
      angles[i] = __builtin_cosf(angle) * step.amplitude;
      angles[half + i] = __builtin_sinf(angle) * step.amplitude;
    }
  });
}

void run_op(Worker& worker, const Logits& op) {
  const Step& step = worker.step;
  const Linear head = worker.linear(op.head, 0);
  const Rows logits{worker.scratch, stride_for(kLogitsAtOnce)};
  worker.prepare_normalized(op.norm, head);
  worker.for_parts(head, 1, [&](Range range) {
    for (i64 first = range.begin; first < range.end; first += kLogitsAtOnce) {
      const i64 count = min(kLogitsAtOnce, range.end - first);
      head.multiply({0, count}, logits, first);
      for (i64 row = 0; row < worker.rows; ++row) {
        const i64 at = (worker.space.kept.begin + row) * head.rows() + first;
        narrow_row(logits[row], count, step.logits, step.dtype, at);
      }
    }
  });
}

// After the last attention, only the tokens that get logits go on.
void drop_unkept(Worker& worker) {
  const Step& step = worker.step;
  const Workspace& space = worker.space;
  if (space.kept.size() == worker.rows) return;
  worker.team.phase(1, [&](i64) {
    for (i64 row = 0, kept = 0; row < space.rows; ++row) {
      if ((space.tokens.begin + row) % step.length < step.length - step.keep) continue;
      std::memmove(worker.stream()[kept++], worker.stream()[row], space.hidden * sizeof(float));
    }
  });
  worker.rows = space.kept.size();
}

void take_part(Worker worker) {
  const Step& step = worker.step;
  const Cache* cache = step.caches;
  for (i64 i = 0; i < step.op_count && worker.rows > 0; ++i) {
    visit_op(step.ops[i], [&](const auto& op) {
      if constexpr (std::is_same_v<decltype(op), const Attention&>) {
        const bool is_last = i == worker.space.last_attention;
        AttentionRun(worker, op, *cache++).run(is_last && worker.space.kept.size() == 0);
        if (is_last) drop_unkept(worker);
      } else {
        run_op(worker, op);
      }
    });
  }
}

}  // namespace

void FEWBITS_ENTRY(const Step& step) {
  const i64 tokens = step.end - step.begin, chunks = ceil_div(tokens, Matmul::kMaxBatch);
  for (i64 chunk = 0; chunk < chunks; ++chunk) {
    const Range part = part_of(tokens, chunk, chunks, 8);
    const Workspace space(step, {step.begin + part.begin, step.begin + part.end});
    Progress progress;
    parallel_for(step.threads, step.threads, [&](i64 member) {
      float* scratch = space.scratch.data + member * space.scratch_stride;
      take_part({Member(progress), space, step, scratch, space.rows});
    });
  }
  static_assert(Matmul::kMaxBatch % 8 == 0);
}

}  // namespace fewbits::decoder
