// Stacks, and switching between them.
#pragma once
#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

#if defined(__x86_64__) && defined(__ELF__) && !defined(XF_PORTABLE_FIBERS)
#define XF_ASSEMBLY_FIBERS
extern "C" void xf_sim_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl xf_sim_switch
  .hidden xf_sim_switch
  .type xf_sim_switch, @function
xf_sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace xf_sim {

constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16;

// Stacks are kept for the next launch; only the pages that were touched take memory.
static char* stack_at(size_t number) {
  static std::vector<char*> stacks;
  while (stacks.size() <= number) {
    void* pages = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    mprotect(pages, GUARD_BYTES, PROT_NONE);
    stacks.push_back((char*)pages + GUARD_BYTES);
  }
  return stacks[number];
}

struct Fiber {
#ifdef XF_ASSEMBLY_FIBERS
  void* top;
  void start(size_t number, void (*body)()) {
    size_t stagger = number % 128 * 448;  // or every stack would fall in the same cache sets
    void** end = (void**)(stack_at(number) + STACK_BYTES - stagger);
    end[-1] = nullptr;
    end[-2] = (void*)body;
    top = end - 8;
  }
  void switch_to(Fiber& next) { xf_sim_switch(&top, next.top); }
#else
  ucontext_t context;
  void start(size_t number, void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack_at(number);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, body, 0);
  }
  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
#endif
};

}  // namespace xf_sim
