// The divergence of a student's distribution p from a teacher's q over one row of logits, and its
// gradient by the student's logits, times the temperature. With m = β·q + (1 - β)·p:
//
//   β = 0       KL(q ‖ p)                          p - q
//   β = 1       KL(p ‖ q)                          p · (log(p/q) - KL(p ‖ q))
//   otherwise   β·KL(q ‖ m) + (1 - β)·KL(p ‖ m)    (1 - β) · p · (log(p/m) - KL(p ‖ m))
//
// One pass sums the divergence and leaves the gradient's two terms in the two rows, so that the
// second pass needs no exponentials.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct DivergenceKernel {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  enum class Kind { forward, reverse, mixed };

  static void run(const DivergenceRow& row) {
    if (row.beta == 0) return run_as<Kind::forward>(row);
    if (row.beta == 1) return run_as<Kind::reverse>(row);
    run_as<Kind::mixed>(row);
  }

  /// The bound keeps the padding of the last vector finite.
  KBIT_INLINE static F log_probability(const DivergenceRow& row,
                                       const DivergenceRow::Logits& logits, std::int64_t i) {
    const F gap = M::load_some(logits.values + i, row.count - i, -kInfinity) - V::splat(logits.top);
    return V::max(V::splat(-1e9F),
                  V::fma(gap, V::splat(row.inverse_temperature), V::splat(-logits.log_total)));
  }

  /// The bound keeps later products from being subnormal.
  KBIT_INLINE static F probability(F logarithm) { return M::exp(V::max(V::splat(-45), logarithm)); }

  /// log(exp(a) + exp(b)), by the series of log(1 + x) = 2 atanh(x / (2 + x)).
  KBIT_INLINE static F log_add_exp(F a, F b) {
    const F x = M::exp(V::max(V::splat(-30), V::splat(0) - V::abs(a - b)));
    const F z = x / (V::splat(2) + x);
    const F square = z * z;
    F series = V::splat(2.0F / 13);
    KBIT_UNROLL
    for (int power = 11; power > 0; power -= 2)
      series = V::fma(series, square, V::splat(2.0F / static_cast<float>(power)));
    return V::fma(series, z, V::max(a, b));
  }

  struct Sums {
    double student_kl = 0;
    double teacher_kl = 0;
    double entropy = 0;
  };

  template <Kind Form>
  KBIT_INLINE static void add_run(const DivergenceRow& row, std::int64_t first, std::int64_t end,
                                  Sums& sums) {
    F student_kl = V::splat(0);
    F teacher_kl = V::splat(0);
    F negative_entropy = V::splat(0);
    for (std::int64_t i = first; i < end; i += kLanes) {
      const F log_p = log_probability(row, row.student, i);
      const F log_q = log_probability(row, row.teacher, i);
      F log_m = Form == Kind::forward ? log_p : log_q;
      if constexpr (Form == Kind::mixed) {
        log_m = log_add_exp(log_p + V::splat(row.log_student_weight),
                            log_q + V::splat(row.log_teacher_weight));
      }
      const F p = probability(log_p);
      const F q = Form == Kind::reverse ? V::splat(0) : probability(log_q);
      const F term = p * (log_p - log_m);
      student_kl = student_kl + term;
      teacher_kl = V::fma(q, log_q - log_m, teacher_kl);
      negative_entropy = V::fma(p, log_p, negative_entropy);
      if (row.weight == 0) continue;
      M::store_some(row.student.values + i, row.count - i, Form == Kind::forward ? p : term);
      M::store_some(row.teacher.values + i, row.count - i, Form == Kind::forward ? q : p);
    }
    sums.student_kl += V::first(M::sum_across(student_kl));
    sums.teacher_kl += V::first(M::sum_across(teacher_kl));
    sums.entropy -= V::first(M::sum_across(negative_entropy));
  }

  template <Kind Form>
  static void run_as(const DivergenceRow& given) {
    // The compiler knows that stores to the rows cannot change a local copy.
    const DivergenceRow row = given;
    // Summing in runs keeps the many tiny terms of a vocabulary from being rounded away.
    constexpr std::int64_t kRun = 512;
    Sums sums;
    for (std::int64_t first = 0; first < row.count; first += kRun)
      add_run<Form>(row, first, M::lesser(row.count, first + kRun), sums);
    const float student_factor = Form == Kind::mixed ? 1 - row.beta : 1;
    const float teacher_factor = Form == Kind::mixed ? row.beta : 1;
    row.results[0] =
        static_cast<float>(student_factor * sums.student_kl + teacher_factor * sums.teacher_kl);
    row.results[1] = static_cast<float>(sums.entropy);
    if (row.weight == 0) return;

    const F factor = V::splat(row.weight * row.inverse_temperature * student_factor);
    const F mean = V::splat(Form == Kind::forward ? 1 : static_cast<float>(sums.student_kl));
    for (std::int64_t i = 0; i < row.count; i += kLanes) {
      const F first = M::load_some(row.student.values + i, row.count - i);
      const F second = M::load_some(row.teacher.values + i, row.count - i);
      M::store_some(row.student.values + i, row.count - i, (first - mean * second) * factor);
    }
  }
};

}  // namespace kbit::cpu
