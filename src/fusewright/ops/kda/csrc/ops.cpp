// From PyTorch's tensors to the kernels' arguments. native.py has checked the dtypes and the sizes, and has made q, k,
// v, g and do aligned matrices with a row for each token. The other tensors are contiguous.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "../../csrc/address.h"
#include "../../csrc/current_stream.h"
#include "../../csrc/tensor_map.h"
#include "call.h"

namespace fusewright::delta {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr const char* kName = "the delta rule";

CUtensorMap describe(const Tensor& tensor, int64_t columns, int64_t stride) {
  CUtensorMap map;
  STD_TORCH_CHECK(describe_matrix(map, tensor.data_ptr(), 2, tensor.numel() / columns, columns, 2 * stride, 64,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
                  kName, ": the driver refused a tensor's layout");
  return map;
}

CUtensorMap by_token(const Tensor& rows) { return describe(rows, rows.size(1), rows.stride(0)); }
CUtensorMap dense(const Tensor& buffer, int64_t columns) { return describe(buffer, columns, columns); }

// `vectors` is `[slots, heads, ...]`.
Tokens tokens_of(const Optional& bounds, int64_t length, int64_t sequences, const Tensor& vectors) {
  return {address<void>(bounds),
          bounds && bounds->scalar_type() == ScalarType::Long,
          static_cast<int>(length),
          static_cast<int>(sequences),
          static_cast<int>(vectors.size(1)),
          static_cast<int>(vectors.size(0) * vectors.size(1))};
}

#define FUSEWRIGHT_INPUTS_SCHEMA                                                                                    \
  "Tensor q, Tensor k, Tensor g, Tensor beta, Tensor? a_log, Tensor? dt_bias, int gate, float scale, float bound, " \
  "float beta_scale, "
#define FUSEWRIGHT_INPUTS                                                                                  \
  Tensor q, Tensor k, Tensor g, Tensor beta, Optional a_log, Optional dt_bias, int64_t gate, double scale, \
      double bound, double beta_scale
#define FUSEWRIGHT_TOKENS_SCHEMA "Tensor? bounds, int length, int sequences) -> ()"
#define FUSEWRIGHT_TOKENS Optional bounds, int64_t length, int64_t sequences

ByHead by_head(const Tensor& tensor) { return {tensor.data_ptr(), tensor.scalar_type() == ScalarType::Float}; }

Inputs inputs_of(FUSEWRIGHT_INPUTS) {
  const int64_t heads = beta.size(2);
  const bool by_channel = g.size(1) != heads;
  return {by_token(q),
          by_token(k),
          by_channel ? by_token(g) : CUtensorMap{},
          by_head(beta),
          by_channel ? ByHead{} : by_head(g),
          address<float>(a_log),
          address<float>(dt_bias),
          g.scalar_type() == ScalarType::Half,
          static_cast<int>(heads * kHead / q.size(1)),
          static_cast<Gate>(gate),
          static_cast<float>(scale),
          static_cast<float>(bound),
          static_cast<float>(beta_scale)};
}

void run_prepare(FUSEWRIGHT_INPUTS, Tensor decayed, Tensor mixing, Tensor vectors, FUSEWRIGHT_TOKENS) {
  const CurrentStream current(kName, q.get_device_index());
  const Prepare call = {inputs_of(q, k, g, beta, a_log, dt_bias, gate, scale, bound, beta_scale), dense(decayed, kHead),
                        dense(mixing, kChunk), address<Vectors>(vectors),
                        tokens_of(bounds, length, sequences, vectors)};
  current.check(prepare(call, current.stream()));
}

void run_scan(Tensor in, Optional first, Tensor decayed, Tensor mixing, Tensor vectors, Tensor out, Optional last,
              Optional states, Optional errors, bool backward, bool v_first, bool whole_heads, FUSEWRIGHT_TOKENS) {
  const CurrentStream current(kName, in.get_device_index());
  const Scan call = {by_token(in),
                     dense(decayed, kHead),
                     dense(mixing, kChunk),
                     dense(out, backward ? kHead : in.size(1)),
                     states ? dense(*states, kHead) : CUtensorMap{},
                     errors ? dense(*errors, kChunk) : CUtensorMap{},
                     address<Vectors>(vectors),
                     address<float>(first),
                     address<float>(last),
                     address<uint16_t>(out),
                     v_first,
                     states.has_value(),
                     errors.has_value(),
                     tokens_of(bounds, length, sequences, vectors)};
  current.check(scan(call, backward, whole_heads, current.stream()));
}

void run_gradients(FUSEWRIGHT_INPUTS, Tensor dout, Tensor vectors, Tensor states, Tensor errors, Tensor dstates,
                   Tensor dupdates, Tensor dq, Tensor dk, Tensor dv, Tensor dg, Tensor dbeta, Optional partials,
                   FUSEWRIGHT_TOKENS) {
  const CurrentStream current(kName, q.get_device_index());
  const Gradients call = {inputs_of(q, k, g, beta, a_log, dt_bias, gate, scale, bound, beta_scale),
                          by_token(dout),
                          dense(dupdates, kHead),
                          dense(errors, kChunk),
                          dense(states, kHead),
                          dense(dstates, kHead),
                          address<Vectors>(vectors),
                          address<uint16_t>(dq),
                          address<uint16_t>(dk),
                          address<uint16_t>(dv),
                          address<uint16_t>(dg),
                          by_head(dbeta),
                          by_head(dg),
                          address<float>(partials),
                          tokens_of(bounds, length, sequences, vectors)};
  current.check(gradients(call, current.attribute(cudaDevAttrMultiProcessorCount), current.stream()));
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_kda_cuda, m) {
  m.def("prepare(" FUSEWRIGHT_INPUTS_SCHEMA
        "Tensor(a!) decayed, Tensor(b!) mixing, Tensor(c!) vectors, " FUSEWRIGHT_TOKENS_SCHEMA);
  m.def(
      "scan(Tensor x, Tensor? first, Tensor decayed, Tensor mixing, Tensor vectors, Tensor(a!) out, Tensor(b!)? last, "
      "Tensor(c!)? states, Tensor(d!)? errors, bool backward, bool v_first, "
      "bool whole_heads, " FUSEWRIGHT_TOKENS_SCHEMA);
  m.def(
      "gradients(" FUSEWRIGHT_INPUTS_SCHEMA
      "Tensor dout, Tensor vectors, Tensor states, Tensor errors, "
      "Tensor dstates, Tensor dupdates, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, Tensor(d!) dg, Tensor(e!) dbeta, "
      "Tensor(f!)? partials, " FUSEWRIGHT_TOKENS_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(fusewright_kda_cuda, CUDA, m) {
  m.impl("prepare", TORCH_BOX(&run_prepare));
  m.impl("scan", TORCH_BOX(&run_scan));
  m.impl("gradients", TORCH_BOX(&run_gradients));
}

}  // namespace fusewright::delta
