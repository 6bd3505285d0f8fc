// Stand-ins for cuDNN's LSTM and GRU, as Keras calls them: one layer, in one direction.

#include <atomic>
#include <cmath>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"

namespace tensorflow::cudnn_rnn {

std::atomic<int> calls;
extern "C" int count_cudnn_calls() { return calls; }

using Numbers = std::vector<double>;

template <typename Visit>
void with_elements(const Tensor& tensor, Visit visit) {
  if (tensor.dtype() == DT_FLOAT) visit(static_cast<float*>(tensor.data()));
  if (tensor.dtype() == DT_DOUBLE) visit(static_cast<double*>(tensor.data()));
  if (tensor.dtype() == DT_HALF) visit(static_cast<Eigen::half*>(tensor.data()));
  if (tensor.dtype() == DT_BFLOAT16) visit(static_cast<bfloat16*>(tensor.data()));
}

const Tensor& input(OpKernelContext* context, const char* name) {
  const Tensor* tensor;
  TF_CHECK_OK(context->input(name, &tensor));
  return *tensor;
}

Numbers read(OpKernelContext* context, const char* name) {
  const Tensor& tensor = input(context, name);
  Numbers numbers(tensor.NumElements());
  with_elements(tensor, [&](auto* elements) {
    for (size_t i = 0; i < numbers.size(); i++) numbers[i] = static_cast<double>(elements[i]);
  });
  return numbers;
}

void write(OpKernelContext* context, int output, const TensorShape& shape, const Numbers& numbers) {
  Tensor* tensor;
  OP_REQUIRES_OK(context, context->allocate_output(output, shape, &tensor));
  with_elements(*tensor, [&](auto* elements) {
    for (size_t i = 0; i < numbers.size(); i++) elements[i] = static_cast<std::decay_t<decltype(*elements)>>(numbers[i]);
  });
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// A part of `params`. The gates are in cuDNN's order: i, f, c, o for an LSTM, and r, z, h for a GRU.
struct Affine {
  int64_t matrix, bias, rows, columns;

  void apply(const double* params, const double* x, double* y) const {
    for (int64_t i = 0; i < rows; i++) {
      double sum = params[bias + i];
      for (int64_t j = 0; j < columns; j++) sum += params[matrix + i * columns + j] * x[j];
      y[i] = sum;
    }
  }

  void add_gradients(const double* params, const double* x, const double* dy, double* dparams, double* dx) const {
    for (int64_t i = 0; i < rows; i++) {
      dparams[bias + i] += dy[i];
      for (int64_t j = 0; j < columns; j++) {
        dparams[matrix + i * columns + j] += dy[i] * x[j];
        dx[j] += dy[i] * params[matrix + i * columns + j];
      }
    }
  }
};

// What the reserve space holds for each unit at each step. A GRU keeps its candidate's recurrent term as the fourth gate.
struct Saved {
  double gates[4], h, c;
};

struct Sizes {
  bool time_major;
  int64_t steps, batch, features, units;
  std::vector<int> lengths;
  Affine from_input, from_state;

  int64_t at(int64_t row, int64_t step) const { return time_major ? step * batch + row : row * steps + step; }
  int64_t reserved_bytes() const { return steps * batch * units * sizeof(Saved); }
  TensorShape output() const { return time_major ? TensorShape{steps, batch, units} : TensorShape{batch, steps, units}; }
};

struct Recurrent : OpKernel {
  explicit Recurrent(OpKernelConstruction* c) : OpKernel(c), is_v3(c->HasAttr("time_major")) {
    std::string mode, direction;
    OP_REQUIRES_OK(c, c->GetAttr("rnn_mode", &mode));
    OP_REQUIRES_OK(c, c->GetAttr("direction", &direction));
    if (is_v3) OP_REQUIRES_OK(c, c->GetAttr("time_major", &time_major));
    is_lstm = mode == "lstm";
    OP_REQUIRES(c, (is_lstm || mode == "gru") && direction == "unidirectional",
                absl::UnimplementedError("simulated GPU: only a unidirectional LSTM or GRU has a stand-in"));
  }

  void Compute(OpKernelContext* context) override {
    const Tensor &x = input(context, "input"), &h = input(context, "input_h");
    OP_REQUIRES(context, x.dims() == 3 && h.dims() == 3, absl::InvalidArgumentError("RNN input and input_h must be 3-D"));
    Sizes n{time_major, x.dim_size(!time_major), x.dim_size(time_major), x.dim_size(2), h.dim_size(2)};
    const int64_t rows = (is_lstm ? 4 : 3) * n.units, biases = rows * (n.features + n.units);
    n.from_input = {0, biases, rows, n.features};
    n.from_state = {rows * n.features, biases + rows, rows, n.units};
    n.lengths.assign(n.batch, n.steps);
    if (is_v3) {
      auto lengths = input(context, "sequence_lengths").flat<int>();
      n.lengths.assign(lengths.data(), lengths.data() + lengths.size());
    }
    bool fits = h.dim_size(!time_major) == 1 && h.dim_size(time_major) == n.batch && n.lengths.size() == n.batch;
    fits &= input(context, "params").NumElements() == biases + 2 * rows;
    fits &= !is_lstm || input(context, "input_c").shape() == h.shape();
    for (int length : n.lengths) fits &= 0 <= length && length <= n.steps;
    OP_REQUIRES(context, fits, absl::InvalidArgumentError("simulated GPU: the sizes are not those of one recurrent layer"));
    calls++;
    run(context, n);
  }

  virtual void run(OpKernelContext* context, const Sizes& n) = 0;

  // A GRU has no cell state, and gives a scalar in its place.
  void write_states(OpKernelContext* context, const Numbers& h, const Numbers& c) {
    const TensorShape& shape = input(context, "input_h").shape();
    write(context, 1, shape, h);
    write(context, 2, is_lstm ? shape : TensorShape{}, is_lstm ? c : Numbers{0});
  }

  bool is_v3, is_lstm, time_major = true;
};

struct Forward : Recurrent {
  using Recurrent::Recurrent;

  void run(OpKernelContext* context, const Sizes& n) override {
    const Numbers x = read(context, "input"), params = read(context, "params");
    Numbers h = read(context, "input_h"), c = is_lstm ? read(context, "input_c") : Numbers(h.size());
    Numbers y(n.output().num_elements()), a(4 * n.units), b(4 * n.units);
    Tensor *reserve, *unused;
    OP_REQUIRES_OK(context, context->allocate_output(3, {n.reserved_bytes() / DataTypeSize(input_type(0))}, &reserve));
    if (num_outputs() > 4) OP_REQUIRES_OK(context, context->allocate_output(4, {}, &unused));
    for (int64_t row = 0; row < n.batch; row++)
      for (int64_t step = 0; step < n.lengths[row]; step++) {
        const int64_t at = n.at(row, step), u = n.units;
        n.from_input.apply(params.data(), &x[at * n.features], a.data());
        n.from_state.apply(params.data(), &h[row * u], b.data());
        for (int64_t i = 0; i < u; i++) {
          Saved& saved = static_cast<Saved*>(reserve->data())[at * u + i];
          double &state = h[row * u + i], &cell = c[row * u + i], *g = saved.gates;
          saved.h = state, saved.c = cell;
          g[0] = sigmoid(a[i] + b[i]), g[1] = sigmoid(a[u + i] + b[u + i]);
          if (is_lstm) {
            g[2] = std::tanh(a[2 * u + i] + b[2 * u + i]), g[3] = sigmoid(a[3 * u + i] + b[3 * u + i]);
            cell = g[1] * cell + g[0] * g[2];
            state = g[3] * std::tanh(cell);
          } else {
            g[3] = b[2 * u + i], g[2] = std::tanh(a[2 * u + i] + g[0] * g[3]);
            state = (1 - g[1]) * g[2] + g[1] * state;
          }
          y[at * u + i] = state;
        }
      }
    write(context, 0, n.output(), y);
    write_states(context, h, c);
  }
};

struct Backward : Recurrent {
  using Recurrent::Recurrent;

  void run(OpKernelContext* context, const Sizes& n) override {
    const Numbers x = read(context, "input"), params = read(context, "params"), dy = read(context, "output_backprop");
    const Tensor& reserve = input(context, "reserve_space");
    Numbers dh = read(context, "output_h_backprop"), dc = is_lstm ? read(context, "output_c_backprop") : Numbers(dh.size());
    const bool fits = dy.size() == n.output().num_elements() && dh.size() == n.batch * n.units && dc.size() == dh.size();
    OP_REQUIRES(context, fits && reserve.TotalBytes() == n.reserved_bytes(),
                absl::InvalidArgumentError("simulated GPU: the gradients or the reserve space are not those of the forward op"));
    Numbers dx(x.size()), dparams(params.size()), da(4 * n.units), db(4 * n.units), earlier(n.units);
    for (int64_t row = 0; row < n.batch; row++)
      for (int64_t step = n.lengths[row] - 1; step >= 0; step--) {
        const int64_t at = n.at(row, step), u = n.units;
        for (int64_t i = 0; i < u; i++) {
          const Saved& saved = static_cast<Saved*>(reserve.data())[at * u + i];
          const double *g = saved.gates, d = dh[row * u + i] + dy[at * u + i];
          earlier[i] = saved.h;
          if (is_lstm) {
            const double squashed = std::tanh(g[1] * saved.c + g[0] * g[2]);
            const double dcell = dc[row * u + i] + d * g[3] * (1 - squashed * squashed);
            db[i] = da[i] = dcell * g[2] * g[0] * (1 - g[0]);
            db[u + i] = da[u + i] = dcell * saved.c * g[1] * (1 - g[1]);
            db[2 * u + i] = da[2 * u + i] = dcell * g[0] * (1 - g[2] * g[2]);
            db[3 * u + i] = da[3 * u + i] = d * squashed * g[3] * (1 - g[3]);
            dh[row * u + i] = 0, dc[row * u + i] = dcell * g[1];
          } else {
            da[2 * u + i] = d * (1 - g[1]) * (1 - g[2] * g[2]);
            db[2 * u + i] = da[2 * u + i] * g[0];
            db[i] = da[i] = da[2 * u + i] * g[3] * g[0] * (1 - g[0]);
            db[u + i] = da[u + i] = d * (saved.h - g[2]) * g[1] * (1 - g[1]);
            dh[row * u + i] = d * g[1];
          }
        }
        n.from_input.add_gradients(params.data(), &x[at * n.features], da.data(), dparams.data(), &dx[at * n.features]);
        n.from_state.add_gradients(params.data(), earlier.data(), db.data(), dparams.data(), &dh[row * u]);
      }
    write(context, 0, input(context, "input").shape(), dx);
    write_states(context, dh, dc);
    write(context, 3, input(context, "params").shape(), dparams);
  }
};

// Null for any other op.
OpKernel* stand_in(OpKernelConstruction* c) {
  const std::string& op = c->def().op();
  if (op == "CudnnRNN" || op == "CudnnRNNV2" || op == "CudnnRNNV3") return new Forward(c);
  if (op.rfind("CudnnRNNBackprop", 0) == 0) return new Backward(c);
  return nullptr;
}

}  // namespace tensorflow::cudnn_rnn
