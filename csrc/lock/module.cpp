// The Python binding of the locks. They are native so that no signal handler can run between taking
// a lock and entering the `with` block that releases it, and so that they cost a step little.
#include <pybind11/pybind11.h>

#include <set>

#include "fair_lock.h"
#include "signals.h"

namespace py = pybind11;

namespace heterps::lock {
namespace {

using signals::Mode;

// A wait for a lock looks for signals this often.
constexpr std::chrono::milliseconds kSlice{50};

Thread main_thread;
int main_depth = 0;  // The guards that the main thread is in.
int forks = 0;
Thread forker;
std::set<Thread> waiting;
signals::Handlers* handlers;  // It is never freed, since it may not outlive the interpreter.

[[noreturn]] void refuse(const char* message) {
  PyErr_SetString(py::module_::import("heterps.errors").attr("StateError").ptr(), message);
  throw py::error_already_set();
}

void run_handlers() {
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

void after_fork() {
  ++forks;
  waiting.clear();
  signals::pending = 0;
  if ((forker = this_thread()) != main_thread) {
    main_thread = forker, main_depth = 0, signals::mode = Mode::kOpen;
  }
}

struct Lock {
  explicit Lock(py::object on_turn) : on_turn(std::move(on_turn)) {}

  // Returns false, without the lock, if it is `yielding` and a signal has come meanwhile.
  bool acquire(Thread thread, bool shared, bool yielding) {
    if (forks_seen != forks && !state.keep_only(forker)) {
      refuse(
          "this process was forked while another thread was in a call on these tables, so its copy "
          "of them may be half changed; start workers while no other thread uses the tables");
    }
    forks_seen = forks;
    if (state.try_acquire(thread, shared)) return true;
    if (state.is_read_by(thread)) refuse("this thread is still reading these tables; call it later");
    if (!Py_IsInitialized()) refuse("Python is exiting, and has stopped a thread within a call");
    const auto waiter = state.enqueue(thread, shared);
    waiting.insert(thread);
    while (!waiter->granted && !(yielding && signals::pending)) {
      PyThreadState* const saved = PyEval_SaveThread();  // A destructor must not take it back.
      waiter->sleep(kSlice);
      PyEval_RestoreThread(saved);
    }
    waiting.erase(thread);
    if (!waiter->granted) state.cancel(waiter);
    return waiter->granted;
  }

  FairLock state;
  py::object on_turn, on_leave = py::none();
  int forks_seen = forks;
};

class Guard {
 public:
  Guard(const py::tuple& locks, bool shared, bool brief)
      : owners_(locks), shared_(shared), brief_(brief) {
    for (const py::handle lock : locks) locks_.push_back(lock.cast<Lock*>());
  }

  void enter() const {
    while (!try_enter(this_thread())) run_handlers();
  }

  void exit() const {
    try {
      for (const Lock* lock : locks_) {
        if (!lock->on_leave.is_none() && lock->state.depth() == 1) lock->on_leave();
      }
    } catch (const std::exception&) {
      leave(this_thread(), locks_.size());
      throw;
    }
    leave(this_thread(), locks_.size());
    run_handlers();
  }

 private:
  bool try_enter(Thread thread) const {
    const bool is_outermost = thread == main_thread && !main_depth++;
    size_t taken = 0;
    try {
      if (is_outermost) {
        signals::set_mode(Mode::kDeferring);
        if (!brief_) handlers->intercept_all();
        run_handlers();  // Of signals that came just before.
      }
      while (taken < locks_.size() && locks_[taken]->acquire(thread, shared_, is_outermost)) ++taken;
      if (taken < locks_.size()) return leave(thread, taken), false;
      for (const Lock* lock : locks_) {
        if (!lock->on_turn.is_none() && lock->state.depth() == 1) lock->on_turn();
      }
    } catch (const std::exception&) {
      leave(thread, taken);
      throw;
    }
    return true;
  }

  void leave(Thread thread, size_t taken) const {
    while (taken) {
      Lock& lock = *locks_[--taken];
      if (lock.forks_seen != forks) lock.state.keep_only(thread);
      lock.state.release(thread);
    }
    if (thread == main_thread && !--main_depth) signals::set_mode(Mode::kOpen);
  }

  py::tuple owners_;  // It keeps the locks alive.
  std::vector<Lock*> locks_;
  bool shared_, brief_;
};

class Interruptible {
 public:
  void enter() {
    is_outermost_ = this_thread() == main_thread && signals::mode == Mode::kDeferring;
    if (!is_outermost_) return;
    const bool raises = handlers->ctrl_c_only_raises();
    signals::set_mode(raises ? Mode::kPassingCtrlC : Mode::kPassingSecondCtrlC);
  }

  void exit() const {
    if (!is_outermost_) return;
    signals::set_mode(Mode::kDeferring);
    run_handlers();
  }

 private:
  bool is_outermost_ = false;
};

template <class Context, auto method>
PyObject* call(PyObject* self, PyObject* const*, Py_ssize_t) {
  try {
    (py::cast<Context&>(self).*method)();
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A step enters four guards, and pybind11's own methods would take as long as their work.
template <class Context>
void make_context_manager(const py::class_<Context>& type) {
  static PyMethodDef methods[] = {
      {"__enter__", (PyCFunction)(void*)call<Context, &Context::enter>, METH_FASTCALL, nullptr},
      {"__exit__", (PyCFunction)(void*)call<Context, &Context::exit>, METH_FASTCALL, nullptr}};
  for (PyMethodDef& method : methods) {
    PyObject* const descriptor = PyDescr_NewMethod((PyTypeObject*)type.ptr(), &method);
    type.attr(method.ml_name) = py::reinterpret_steal<py::object>(descriptor);
  }
}

}  // namespace
}  // namespace heterps::lock

PYBIND11_MODULE(_lock, module) {
  using namespace heterps::lock;
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<Thread>();
  handlers = new signals::Handlers;
  pthread_atfork(nullptr, nullptr, after_fork);
  py::class_<Lock>(module, "Lock")
      .def(py::init<py::object>(), py::arg("on_turn") = py::none())
      .def_readwrite("on_leave", &Lock::on_leave)
      .def("try_acquire", [](Lock& lock) { return lock.state.try_acquire(this_thread(), false); })
      .def("release", [](Lock& lock) { lock.state.release(this_thread()); })
      .def("writer", [](const Lock& lock) { return lock.state.writer(); })
      .def("turns", [](const Lock& lock) { return lock.state.turns(); })
      .def("is_mine", [](const Lock& lock) { return lock.state.is_written_by(this_thread()); });
  module.def("is_waiting", [](Thread thread) { return waiting.count(thread) > 0; });
  make_context_manager(py::class_<Guard>(module, "Guard")
                           .def(py::init<py::tuple, bool, bool>(), py::arg("locks"), py::kw_only(),
                                py::arg("shared") = false, py::arg("brief") = false));
  make_context_manager(py::class_<Interruptible>(module, "Interruptible").def(py::init<>()));
}
