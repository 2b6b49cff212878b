// Deferring Python's signal handlers until the main thread's call has ended.
//
// Python's own C handler only notes a signal, and the interpreter runs the Python handler at its
// next bytecode. `intercept` stands in for that C handler, and passes the signal on at once or
// later. It stays in place between calls, so a call pays one system call for each handled signal,
// to see that the program has not set the handler anew. signal.getsignal() shows no difference.
#pragma once

#include <pybind11/pybind11.h>
#include <signal.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>

namespace heterps::lock::signals {

namespace py = pybind11;

enum class Mode {
  kOpen,
  kDeferring,
  // In a long wait, where an exception does no harm, Ctrl-C goes through.
  kPassingCtrlC,
  // There, a program's own handler might save or load, so it runs only if the user insists.
  kPassingSecondCtrlC,
};

// A launcher may repeat a signal within the first time. After the second, it is a new request.
constexpr double kEchoSeconds = 0.2, kForgottenSeconds = 60;

inline std::atomic<Mode> mode{Mode::kOpen};
inline std::atomic<uint64_t> pending{0};
inline std::atomic<double> last_ctrl_c{-kForgottenSeconds};

constexpr uint64_t bit(int number) { return uint64_t{1} << (number - 1); }

// Has the interpreter run the handlers of the chosen signals that are pending.
inline void pass_on(uint64_t chosen) {
  if (!(pending & chosen)) return;
  const uint64_t due = pending.fetch_and(~chosen) & chosen;
  for (int number = 1; number < NSIG; ++number) {
    if (due & bit(number)) PyErr_SetInterruptEx(number);
  }
}

inline void set_mode(Mode next) {
  mode = next;
  pass_on(next == Mode::kOpen ? ~uint64_t{0} : next == Mode::kPassingCtrlC ? bit(SIGINT) : 0);
}

inline bool is_second_ctrl_c() {
  using Clock = std::chrono::steady_clock;
  const double now = std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
  const double gap = now - last_ctrl_c.exchange(now);
  return kEchoSeconds < gap && gap < kForgottenSeconds;
}

// It runs on any thread. The signal is noted before the mode is read, so that none is missed.
inline void intercept(int number) {
  const int error = errno;
  const bool insists = number == SIGINT && is_second_ctrl_c();
  pending |= bit(number);
  const Mode now = mode;
  if (now == Mode::kOpen || (number == SIGINT && now == Mode::kPassingCtrlC) ||
      (insists && now == Mode::kPassingSecondCtrlC)) {
    pass_on(bit(number));
  }
  errno = error;
}

class Handlers {
 public:
  Handlers() : module_(py::module_::import("_signal")), get_(module_.attr("getsignal")) {
    if (PyCFunction_GetFlags(get_.ptr()) != METH_O) throw py::import_error("unknown getsignal()");
    for (int number = 1; number < NSIG; ++number) numbers_[number] = py::int_(number);
  }

  bool ctrl_c_only_raises() const { return of(SIGINT).is(module_.attr("default_int_handler")); }

  // For the main thread. A C handler that is not Python's is left alone.
  void intercept_all() {
    const int end = calls_++ % kRealTimeInterval ? kFirstRealTime : NSIG;
    for (int number = 1; number < end; ++number) {
      const py::object handler = of(number);
      if (PyLong_CheckExact(handler.ptr()) || handler.is_none()) continue;  // Default, or ignored.
      struct sigaction action;
      sigaction(number, nullptr, &action);
      if (!pythons_) pythons_ = find_pythons(number, handler, action);
      if (action.sa_handler == pythons_) {
        action.sa_handler = intercept;
        sigaction(number, &action, nullptr);
      }
    }
  }

 private:
  using Handler = void (*)(int);

  // Half of the signals are real-time ones. Few programs handle any, so few calls look for that.
  static constexpr int kFirstRealTime = 32, kRealTimeInterval = 16;

  // An ordinary call would cost three times as much, and this runs for each signal.
  py::object of(int number) const {
    const auto get = PyCFunction_GET_FUNCTION(get_.ptr());
    return py::reinterpret_steal<py::object>(get(module_.ptr(), numbers_[number].ptr()));
  }

  // Python does not export it, so it is made to install it, and then that is undone.
  Handler find_pythons(int number, const py::object& handler, const struct sigaction& standing) {
    module_.attr("signal")(number, handler);
    struct sigaction installed;
    sigaction(number, &standing, &installed);
    return installed.sa_handler;
  }

  py::object module_, get_, numbers_[NSIG];
  Handler pythons_ = nullptr;
  unsigned calls_ = 0;
};

}  // namespace heterps::lock::signals
