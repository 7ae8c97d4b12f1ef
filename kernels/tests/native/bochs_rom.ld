OUTPUT_FORMAT(binary)
SECTIONS {
  .bss 0x10000 (NOLOAD) : { *(.bss*) }
  .rom 0xf0000 : { *(.boot) *(.text*) *(.rodata*) . = 0xfff0; *(.reset) }
  /DISCARD/ : { *(*) }
}
