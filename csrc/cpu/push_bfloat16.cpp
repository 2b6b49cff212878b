// Compiles each rule's updates for bfloat16 rows of any dim.
#include "push_update.h"

namespace heterps::cpu {

#define HPS_COMPILE(Rule) HPS_COMPILE_FOR_ELEMENT(Rule, BFloat16)
HPS_FOR_EACH_RULE(HPS_COMPILE)

}  // namespace heterps::cpu
