// Takes the processor from reset to 64-bit mode with AVX-512 on, and calls serve(). It is the
// machine's ROM, which appears at 0xf0000, so no BIOS and no operating system run.
.section .reset, "ax"
.code16
  ljmp $0xf000, $0
  .balign 16

.section .boot, "ax"
start:
  // Page tables at 0x1000 map the first GiB to itself in pages of 2 MiB. Memory starts as zeros.
  movl $0x2003, 0x1000
  movl $0x3003, 0x2000
  mov $0x3000, %di
  mov $0x83, %eax
1:
  mov %eax, (%di)
  add $0x200000, %eax
  add $8, %di
  cmp $0x4000, %di
  jne 1b
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax  // PAE, OSFXSR, OSXMMEXCPT and OSXSAVE
  mov %eax, %cr4
  mov $0xc0000080, %ecx  // EFER
  mov $0x100, %eax  // long mode
  xor %edx, %edx
  wrmsr
  xor %ecx, %ecx  // XCR0
  mov $0xe7, %eax  // x87, SSE, AVX and the three parts of AVX-512
  xsetbv
  lgdtl %cs:descriptors - start
  mov $0x80000033, %eax  // paging, protection and a floating-point unit
  mov %eax, %cr0
  ljmpl $8, $wide

.code64
wide:
  lidt no_handlers  // so that any fault stops the machine
  mov $0x800000, %rsp
  call serve

  .balign 8
descriptors:  // the first is never used, so it holds the table's size and address
  .word 15
  .long descriptors
  .word 0
  .quad 0x00209b0000000000
no_handlers:
  .fill 10
