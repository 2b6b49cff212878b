// The click-through row of Paddle's GPU parameter server, as rules.Ctr describes it.
// Element 0 of its vector is embed_w, and the others are embedx. Each of those parts is updated
// by one of the three optimizers here, with settings and state of its own.
#pragma once

#include "hash.h"
#include "rules.h"
#include "table_group.h"

namespace heterps {

struct PartSettings {
  float lr, initial_g2sum, beta1, beta2, eps, low, high;
};

// The mean and the mean square of a part's gradient.
struct Moments {
  float mean, square;
};

// An optimizer is made from the part's state, which `advance` then moves on. `descent` is what to
// take from one element.
struct PartAdagrad {
  static constexpr int kPerElement = 0, kPerPart = 1;
  float rate;

  static HPS_FN float initial_state(const PartSettings&, int) { return 0.0f; }
  HPS_FN PartAdagrad(const PartSettings& s, const float* state)
      : rate(s.lr * sqrtf(s.initial_g2sum / (s.initial_g2sum + state[0]))) {}
  HPS_FN void advance(float* state, Moments g) const { state[0] += g.square; }
  HPS_FN float descent(float g, float*) const { return rate * g; }
};

// The part's state is the powers of the betas.
struct PartAdam {
  static constexpr int kPerElement = 2, kPerPart = 2;
  float rate, beta1, beta2, eps;

  static HPS_FN float initial_state(const PartSettings& s, int k) { return k ? s.beta2 : s.beta1; }
  HPS_FN PartAdam(const PartSettings& s, const float* powers)
      : rate(s.lr * sqrtf(1.0f - powers[1]) / (1.0f - powers[0])),
        beta1(s.beta1), beta2(s.beta2), eps(s.eps) {}
  HPS_FN void advance(float* powers, Moments) const {
    powers[0] *= beta1;
    powers[1] *= beta2;
  }
  HPS_FN void blend(float* moments, Moments g) const {
    moments[0] = beta1 * moments[0] + (1.0f - beta1) * g.mean;
    moments[1] = beta2 * moments[1] + (1.0f - beta2) * g.square;
  }
  HPS_FN float descent(float g, float* moments) const {
    blend(moments, {g, g * g});
    return rate * (moments[0] / (sqrtf(moments[1]) + eps));
  }
};

// One m and one v serve all elements, and come before the powers.
struct PartSharedAdam {
  static constexpr int kPerElement = 0, kPerPart = 4;
  PartAdam adam;
  float m, v;

  static HPS_FN float initial_state(const PartSettings& s, int k) {
    return k < 2 ? 0.0f : PartAdam::initial_state(s, k - 2);
  }
  HPS_FN PartSharedAdam(const PartSettings& s, const float* state)
      : adam(s, state + 2), m(state[0]), v(state[1]) {}
  HPS_FN void advance(float* state, Moments g) const {
    adam.blend(state, g);  // These are the means of the elements' moments.
    adam.advance(state + 2, g);
  }
  HPS_FN float descent(float g, float*) const {
    float moments[2] = {m, v};
    return adam.descent(g, moments);
  }
};

// What one step brings to a row, besides its gradient.
struct Visit {
  Clicks* clicks;
  float show, click;
  float samples;  // From the gradient of a mean loss to the sum of the samples' own.
  int embedx_dim;
  u64 stream;
};

template <class Part>
struct Ctr : RuleDefaults {
  struct Settings {
    PartSettings weight, embedx;
    float skip_weight, click_weight, embedx_threshold, embedx_range;

    HPS_FN float score(double show, double click) const {
      return skip_weight * (float)(show - click) + click_weight * (float)click;
    }
  };
  enum State { kDeltaScore, kUnseenDays, kHasEmbedx, kWeightState };
  static constexpr int kEmbedxState = kWeightState + Part::kPerPart;
  static constexpr int kPerElement = Part::kPerElement, kPerRow = kEmbedxState + Part::kPerPart;
  static constexpr bool kCountsClicks = true;

  const Settings& s;
  Visit visit;
  Part weight, embedx;
  Clicks totals;
  float scale;
  bool had_embedx, earns_embedx;

  static HPS_FN float initial_row_state(const Settings& s, int k, bool assigned) {
    if (k < kWeightState) return k == kHasEmbedx && assigned;
    return k < kEmbedxState ? Part::initial_state(s.weight, k - kWeightState)
                            : Part::initial_state(s.embedx, k - kEmbedxState);
  }

  // sum(term) adds up term(gradient, column) over the row.
  template <class Sum>
  HPS_FN Ctr(const Settings& settings, float* state, const Visit& given, Sum sum)
      : s(settings), visit(given), weight(s.weight, state + kWeightState),
        embedx(s.embedx, state + kEmbedxState),
        totals{given.clicks->show + given.show, given.clicks->click + given.click},
        scale(given.samples / given.show), had_embedx(state[kHasEmbedx] != 0.0f) {
    // A negative count would make CVM's logarithms NaN, so its update is dropped.
    const bool counts = given.show > 0.0f && given.click >= 0.0f;
    state[kDeltaScore] += counts ? s.score(given.show, given.click) : not_a_number();
    state[kUnseenDays] = 0.0f;
    earns_embedx = s.embedx.lr != 0.0f && s.score(totals.show, totals.click) >= s.embedx_threshold;
    state[kHasEmbedx] = had_embedx || earns_embedx;

    const float first = sum([&](float g, int c) { return c ? 0.0f : scale * g; });
    const float rest = sum([&](float g, int c) { return c ? scale * g : 0.0f; });
    const float squares = sum([&](float g, int c) { return c ? (scale * g) * (scale * g) : 0.0f; });
    weight.advance(state + kWeightState, {first, first * first});
    if (!had_embedx) return;
    embedx.advance(state + kEmbedxState, {rest / given.embedx_dim, squares / given.embedx_dim});
  }

  HPS_FN float update(float w, float g, float* state, int column) const {
    if (column == 0) return descend(s.weight, w, weight.descent(scale * g, state));
    if (had_embedx) return descend(s.embedx, w, embedx.descent(scale * g, state));
    if (!earns_embedx) return w;
    return s.embedx_range * (1.0f - unit_interval(draw(visit.stream, column) >> 40));
  }

  HPS_FN void commit() const { *visit.clicks = totals; }

  // fminf and fmaxf would hide a NaN.
  static HPS_FN float descend(const PartSettings& part, float w, float descent) {
    w -= descent;
    return part.lr == 0.0f ? w : w < part.low ? part.low : w > part.high ? part.high : w;
  }
};

using CtrAdagrad = Ctr<PartAdagrad>;
using CtrAdam = Ctr<PartAdam>;
using CtrSharedAdam = Ctr<PartSharedAdam>;

#define HPS_FOR_EACH_CTR_RULE(X) X(CtrAdagrad) X(CtrAdam) X(CtrSharedAdam)

}  // namespace heterps
