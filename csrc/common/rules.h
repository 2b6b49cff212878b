// The sparse optimizers. A rule is a structure here, a name in HPS_FOR_EACH_RULE, and a class of
// the same name in heterps/table/rules.py that has its Settings and names its state.
//
// One update constructs the rule from the row's own state, then calls `update` on each element.
// Both work on copies, which are stored only if every result is finite.
#pragma once

#include "base.h"

namespace heterps {

struct RuleDefaults {
  static constexpr int kPerElement = 0;  // Floats of state for each element of the vector.
  static constexpr int kPerRow = 0;      // Floats of state for the whole row.
  static constexpr bool kUsesMeanSquare = false;
  static constexpr bool kCountsClicks = false;  // See ctr.h.

  // The value at which all of a new row's state starts.
  template <class Settings>
  static HPS_FN float initial_state(const Settings&) { return 0.0f; }
};

// A step along `direction`, after decoupled weight decay.
struct Descent {
  float lr, keep;
  HPS_FN Descent(float rate, float weight_decay) : lr(rate), keep(1.0f - rate * weight_decay) {}
  HPS_FN float operator()(float w, float direction) const { return w * keep - lr * direction; }
};

struct SGD : RuleDefaults {
  struct Settings { float lr, weight_decay; };
  Descent descend;

  HPS_FN SGD(const Settings& s, float*, float) : descend(s.lr, s.weight_decay) {}
  HPS_FN float update(float w, float g, float*) const { return descend(w, g); }
};

struct AdagradBase : RuleDefaults {
  struct Settings { float lr, eps, initial_accumulator, weight_decay; };
  static HPS_FN float initial_state(const Settings& s) { return s.initial_accumulator; }
};

struct Adagrad : AdagradBase {
  static constexpr int kPerElement = 1;
  Descent descend;
  float eps;

  HPS_FN Adagrad(const Settings& s, float*, float) : descend(s.lr, s.weight_decay), eps(s.eps) {}
  HPS_FN float update(float w, float g, float* state) const {
    state[0] += g * g;
    return descend(w, g / (sqrtf(state[0]) + eps));
  }
};

struct RowWiseAdagrad : AdagradBase {
  static constexpr int kPerRow = 1;
  static constexpr bool kUsesMeanSquare = true;
  Descent descend;
  float gain;

  HPS_FN RowWiseAdagrad(const Settings& s, float* row_state, float mean_square)
      : descend(s.lr, s.weight_decay) {
    row_state[0] += mean_square;
    gain = 1.0f / (sqrtf(row_state[0]) + s.eps);
  }
  HPS_FN float update(float w, float g, float*) const { return descend(w, g * gain); }
};

struct Adam : RuleDefaults {
  // The betas come as 1 - beta, which keeps float32's precision where beta is near 1.
  struct Settings { float lr, weight_decay, eps, rest1, rest2; };
  static constexpr int kPerElement = 2;
  static constexpr int kPerRow = 1;  // The step count. It stops at 2^24, long after it matters.
  Descent descend;
  float eps, rest1, rest2, unbias1, unbias2;

  HPS_FN Adam(const Settings& s, float* row_state, float)
      : descend(s.lr, s.weight_decay), eps(s.eps), rest1(s.rest1), rest2(s.rest2) {
    const float step = row_state[0] += 1.0f;
    unbias1 = -1.0f / expm1f(step * log1pf(-rest1));
    unbias2 = 1.0f / sqrtf(-expm1f(step * log1pf(-rest2)));
  }
  HPS_FN float update(float w, float g, float* state) const {
    const float m = state[0] += rest1 * (g - state[0]);
    const float v = state[1] += rest2 * (g * g - state[1]);
    return descend(w, m * unbias1 / (sqrtf(v) * unbias2 + eps));
  }
};

// FTRL-Proximal (McMahan et al., 2013).
struct Ftrl : RuleDefaults {
  struct Settings { float lr, beta, l1, l2; };
  static constexpr int kPerElement = 2;
  Settings s;

  HPS_FN Ftrl(const Settings& settings, float*, float) : s(settings) {}
  HPS_FN float update(float w, float g, float* state) const {
    const float n = state[1] + g * g;
    if (s.lr == 0.0f || n == 0.0f) return w;
    const float curvature = (s.beta + sqrtf(n)) / s.lr + s.l2;
    // The paper's z - sigma * w is the z that gives w at the new curvature. Taking it from w
    // honours initial and assigned values, and a change of rate. Only at 0 does w not tell z.
    const float z = g + (w == 0.0f ? state[0] : -w * curvature - copysignf(s.l1, w));
    state[0] = z;
    state[1] = n;
    return fabsf(z) <= s.l1 ? 0.0f : (copysignf(s.l1, z) - z) / curvature;
  }
};

#define HPS_FOR_EACH_RULE(X) X(SGD) X(Adagrad) X(RowWiseAdagrad) X(Adam) X(Ftrl)

}  // namespace heterps
