// Compiles each rule's push for float32 rows of dim 24.
#include "push_update.h"

namespace heterps::cpu {

#define HPS_COMPILE(Rule) HPS_COMPILE_FOR_DIM(Rule, 24)
HPS_FOR_EACH_RULE(HPS_COMPILE)

}  // namespace heterps::cpu
