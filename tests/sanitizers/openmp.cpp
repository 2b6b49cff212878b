// Tells ThreadSanitizer where a parallel region starts and ends, which it cannot see in libgomp.
// It is preloaded, and so serves torch's regions too. A region's threads stay unordered among
// themselves.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

using Body = void (*)(void*);

struct Region {
  Body body;
  void* data;
  char start, end;
};

void take_part(void* given) {
  Region& region = *static_cast<Region*>(given);
  __tsan_acquire(&region.start);
  region.body(region.data);
  __tsan_release(&region.end);
}

}  // namespace

extern "C" void GOMP_parallel(Body body, void* data, unsigned threads, unsigned flags) {
  static const auto real = reinterpret_cast<decltype(&GOMP_parallel)>(
      dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_parallel"));
  Region region = {body, data, 0, 0};
  __tsan_release(&region.start);
  real(take_part, &region, threads, flags);
  __tsan_acquire(&region.end);
}
