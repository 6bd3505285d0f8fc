// Stand-ins for NCCL within one process. As on real cards, no device goes on until all have come.

#include <map>
#include <vector>

#include "tensorflow/core/framework/collective.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tensorflow::nccl {

struct Participant {
  const Tensor* input;  // Null for one that only receives.
  Tensor* output;
  StatusCallback done;
};
using Group = std::map<int, Participant>;

// Returns the whole group, in the order of its ranks, to the last that arrives, and nobody to the others.
Group join(const std::string& key, size_t size, int rank, Participant participant) {
  static mutex lock;
  static std::map<std::string, Group> waiting;
  mutex_lock held(lock);
  waiting[key].emplace(rank, std::move(participant));
  return waiting[key].size() == size ? std::move(waiting.extract(key).mapped()) : Group();
}

template <typename T>
absl::Status reduce_as(const Group& group, const std::string& reduction) {
  for (int64_t i = 0; i < group.begin()->second.input->NumElements(); i++) {
    std::optional<T> total;
    for (const auto& [rank, each] : group) {
      const T value = static_cast<T*>(each.input->data())[i];
      if (!total) total = value;
      else if (reduction == "sum" || reduction == "Add") total = *total + value;
      else if (reduction == "prod" || reduction == "Mul") total = *total * value;
      else if (reduction == "max" || reduction == "Maximum") total = std::max(*total, value);
      else if (reduction == "min" || reduction == "Minimum") total = std::min(*total, value);
      else return absl::UnimplementedError("simulated GPU: no all-reduce with " + reduction);
    }
    for (const auto& [rank, each] : group) static_cast<T*>(each.output->data())[i] = *total;
  }
  return absl::OkStatus();
}

absl::Status reduce(const Group& group, const std::string& reduction) {
  const Tensor& first = *group.begin()->second.input;
  for (const auto& [rank, each] : group)
    if (each.input->shape() != first.shape()) return absl::InvalidArgumentError("simulated GPU: an all-reduce of unequal shapes");
  switch (first.dtype()) {
    case DT_HALF: return reduce_as<Eigen::half>(group, reduction);
    case DT_BFLOAT16: return reduce_as<bfloat16>(group, reduction);
    case DT_FLOAT: return reduce_as<float>(group, reduction);
    case DT_DOUBLE: return reduce_as<double>(group, reduction);
    case DT_INT32: return reduce_as<int32_t>(group, reduction);
    case DT_INT64: return reduce_as<int64_t>(group, reduction);
    default: return absl::UnimplementedError("simulated GPU: no all-reduce of this type");
  }
}

// Gives each participant all inputs in a row. With a single input, that is a broadcast.
absl::Status gather(const Group& group) {
  std::string bytes;
  for (const auto& [rank, each] : group)
    if (each.input) bytes += each.input->tensor_data();
  for (const auto& [rank, each] : group) bytes.copy(static_cast<char*>(each.output->data()), each.output->TotalBytes());
  return absl::OkStatus();
}

void finish(const Group& group, const absl::Status& status) {
  for (const auto& [rank, each] : group) each.done(status);
}

// The op of tf.distribute.NcclAllReduce.
struct AllReduce : AsyncOpKernel {
  explicit AllReduce(OpKernelConstruction* c) : AsyncOpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("reduction", &reduction));
    OP_REQUIRES_OK(c, c->GetAttr("num_devices", &size));
    OP_REQUIRES_OK(c, c->GetAttr("shared_name", &shared_name));
  }

  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    Tensor* output;
    OP_REQUIRES_OK_ASYNC(context, context->allocate_output(0, context->input(0).shape(), &output), done);
    const std::string key = absl::StrCat(shared_name, ";", context->step_id(), ";", context->frame_iter().frame_id, ";", context->frame_iter().iter_id);
    auto report = [=](const absl::Status& status) { context->SetStatus(status), done(); };
    const Group group = join(key, size, context->device()->parsed_name().id, {&context->input(0), output, report});
    if (!group.empty()) finish(group, reduce(group, reduction));
  }

  std::string reduction, shared_name;
  int size;
};

// In place of NcclCommunicator::Enqueue, to which TensorFlow's collective ops hand their work.
void enqueue(NcclCommunicatorInterface*, std::shared_ptr<CollectiveContext> context, StatusCallback done) {
  const CollectiveParams& params = *context->col_params;
  const CollectiveType type = params.instance.type;
  if (type != REDUCTION_COLLECTIVE && type != GATHER_COLLECTIVE && type != BROADCAST_COLLECTIVE)
    return done(absl::UnimplementedError("simulated GPU: this collective has no stand-in"));
  context->col_exec->WaitForDependencies(params);
  context->col_exec->UnblockDependencies(params);
  const Tensor* input = type == BROADCAST_COLLECTIVE && !params.is_source ? nullptr : context->input;
  const Group group = join(context->exec_key, params.group.group_size, params.default_rank, {input, context->output, done});
  if (!group.empty()) finish(group, type == REDUCTION_COLLECTIVE ? reduce(group, params.merge_op->type_string()) : gather(group));
}

}  // namespace tensorflow::nccl
