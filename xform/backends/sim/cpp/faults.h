// Leaving a launch with a message, also when the kernel's own code traps.
#pragma once
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>

#include "state.h"

namespace xf_sim {

enum Outcome { FINISHED, FAILED, INTERRUPTED };
static sigjmp_buf way_out;
static char fault[4096];
static int fault_line;
static volatile sig_atomic_t interrupted;

__attribute__((format(printf, 1, 2), cold)) static std::string text(const char* format, ...) {
  char buffer[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(buffer, sizeof buffer, format, values);
  va_end(values);
  return buffer;
}

__attribute__((format(printf, 1, 2), cold, noreturn)) static void fail(const char* format, ...) {
  int start = self ? snprintf(fault, sizeof fault, "block %d, thread %d: ", self->block->index, self->index) : 0;
  va_list values;
  va_start(values, format);
  vsnprintf(fault + start, sizeof fault - start, format, values);
  va_end(values);
  fault_line = self ? self->line : 0;
  siglongjmp(way_out, FAILED);
}

static std::string agent_name(int agent) {
  const Block& block = machine.blocks[agent / machine.block_agents];
  int number = agent % machine.block_agents, threads = block.threads.size(), warps = block.warps.size();
  if (number < threads) return text("thread %d of block %d", number, block.index);
  if (number < threads + warps) return text("warp %d of block %d", number - threads, block.index);
  return text("the copy engine of block %d", block.index);
}

static pthread_t simulating_thread;

static void on_signal(int number) {
  bool ours = pthread_equal(pthread_self(), simulating_thread);
  // The first Ctrl-C waits for a safe place. The second also leaves a loop that calls no wrapper.
  if (number == SIGINT && interrupted && ours) siglongjmp(way_out, INTERRUPTED);
  else if (number == SIGINT) interrupted = 1;
  else if (!ours) signal(number, SIG_DFL);  // another thread's crash takes its usual course
  else if (number == SIGFPE) fail("integer division by zero");
  else if (self) self->line = 0, fail("the kernel crashed: it touched memory without a wrapper, or its arrays overflow the stack");
  else fail("the simulator crashed");
}

static void heed_interrupt() {
  if (interrupted) siglongjmp(way_out, INTERRUPTED);
}

class SignalGuard {
  static constexpr int COUNT = 5, NUMBERS[COUNT] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGINT};
  struct sigaction before[COUNT];
  stack_t stack_before;

 public:
  SignalGuard() {
    static char spare_stack[1 << 17];
    stack_t stack = {};
    stack.ss_sp = spare_stack;
    stack.ss_size = sizeof spare_stack;
    sigaltstack(&stack, &stack_before);
    struct sigaction action = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_ONSTACK;
    interrupted = 0;
    simulating_thread = pthread_self();
    for (int i = 0; i < COUNT; ++i) {
      sigaction(NUMBERS[i], nullptr, &before[i]);
      if (before[i].sa_handler != SIG_IGN) sigaction(NUMBERS[i], &action, nullptr);
    }
  }
  ~SignalGuard() {
    for (int i = 0; i < COUNT; ++i) sigaction(NUMBERS[i], &before[i], nullptr);
    sigaltstack(&stack_before, nullptr);
    if (interrupted) raise(SIGINT);  // for the handler that it was meant for
  }
};

void bad_registers(int at, int count, int size) {
  if (at < 0 || at > size - count) fail("out of bounds: %d registers from %d, in an array of %d", count, at, size);
  fail("misaligned: %d registers from %d, in an array of %d", count, at, size);
}

}  // namespace xf_sim
