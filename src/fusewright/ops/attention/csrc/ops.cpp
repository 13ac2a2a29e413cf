// From PyTorch's tensors to the kernels' arguments. choice.py has checked their sizes, and kernels.py their layouts.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>

#include "../../csrc/address.h"
#include "../../csrc/current_stream.h"
#include "../../csrc/tensor_map.h"
#include "call.h"

namespace fusewright::attention {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr const char* kName = "attention";
constexpr int kLargestShift = 3;

CUtensorMap describe(const Tensor& x, int shift) {
  CUtensorMap map;
  STD_TORCH_CHECK(describe_tensor<3>(map, x.data_ptr(), 2, {x.size(2), x.size(1), x.size(0)},
                                     {2 * x.size(2), 2 * x.stride(0)}, {1 << shift, kRows >> shift},
                                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                  kName, ": the driver refused a tensor's layout");
  return map;
}

// For a pass that owns the queries.
Call call_of(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds, const Optional& sinks,
             const Optional& lse, double scale) {
  const int shift = std::min(kLargestShift, __builtin_ctzll(q.size(1) / k.size(1)));
  STD_TORCH_CHECK(std::max(q.size(0), k.size(0)) << shift < 1 << 30, kName, ": too many tokens; split the batch");
  return {{describe(q, shift)},
          {describe(k, 0), describe(v, 0)},
          {static_cast<int>(q.size(0)), static_cast<int>(q.size(1)), shift},
          {static_cast<int>(k.size(0)), static_cast<int>(k.size(1)), 0},
          static_cast<int>(q.size(2)),
          static_cast<int>(v.size(2)),
          static_cast<float>(scale),
          address<int2>(bounds),
          address<float>(sinks),
          {},
          address<float>(lse)};
}

void run_on(const CurrentStream& current, Pass pass, Call& call, const Tensor& q) {
  const int64_t items = int64_t{spans(pass, call)} * call.mine.packs();
  const Tensor order = torch::stable::new_empty(q, {1 + items}, ScalarType::Int);
  call.order = address<int>(order);
  current.check(run(pass, call, q.scalar_type() == ScalarType::Half, current.attribute(cudaDevAttrMultiProcessorCount),
                    current.stream()));
}

void forward(Tensor q, Tensor k, Tensor v, Tensor bounds, Optional sinks, double scale, Tensor out, Optional lse,
             Optional units) {
  const CurrentStream current(kName, q.get_device_index());
  Call call = call_of(q, k, v, bounds, sinks, lse, scale);
  call.units = address<float2>(units);
  if (units) call.row_tokens = q.size(0) / units->size(0);
  STD_TORCH_CHECK(!units || call.row_tokens >= kRows, kName, ": rows with units are shorter than a tile");
  call.results[0] = address<uint16_t>(out);
  run_on(current, Pass::kForward, call, q);
}

void backward(Tensor q, Tensor k, Tensor v, Tensor bounds, Optional sinks, double scale, Tensor out, Tensor lse,
              Tensor grad, Tensor dq, Tensor dk, Tensor dv, Optional dsinks) {
  const CurrentStream current(kName, q.get_device_index());
  Call call = call_of(q, k, v, bounds, sinks, lse, scale);
  call.own[1] = describe(grad, call.mine.shift);
  call.own[2] = describe(out, call.mine.shift);
  call.statistics_rows = spans(Pass::kQueries, call) * groups(Pass::kQueries, width_of(call)) * kRows;
  const Tensor statistics = torch::stable::new_empty(lse, {call.mine.packs(), call.statistics_rows, 2});
  call.statistics = address<float>(statistics);
  call.dsinks = address<float>(dsinks);
  call.results[0] = address<uint16_t>(dq);
  run_on(current, Pass::kQueries, call, q);

  call.bounds += call.mine.tokens;
  std::swap(call.mine, call.theirs);
  std::swap_ranges(call.streamed, call.streamed + 2, call.own);
  call.results[0] = address<uint16_t>(dk);
  call.results[1] = address<uint16_t>(dv);
  run_on(current, Pass::kKeys, call, q);
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_attention_cuda, m) {
  m.def(
      "forward(Tensor q, Tensor k, Tensor v, Tensor bounds, Tensor? sinks, float scale, Tensor(a!) out, "
      "Tensor(b!)? lse, Tensor? units=None) -> ()");
  m.def(
      "backward(Tensor q, Tensor k, Tensor v, Tensor bounds, Tensor? sinks, float scale, Tensor out, Tensor lse, "
      "Tensor grad, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, Tensor(d!)? dsinks) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fusewright_attention_cuda, CUDA, m) {
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("backward", TORCH_BOX(&backward));
}

}  // namespace fusewright::attention
