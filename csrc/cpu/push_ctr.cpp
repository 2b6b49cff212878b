// Compiles the Ctr rules' updates. Their rows are always float32.
#include "push_update.h"

namespace heterps::cpu {

#define HPS_COMPILE(Rule) HPS_COMPILE_FOR_ELEMENT(Rule, Float32)
HPS_FOR_EACH_CTR_RULE(HPS_COMPILE)

}  // namespace heterps::cpu
