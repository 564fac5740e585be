/* Puts together the code that runs before the API's first answer, and the code that serves a running
   guest. Linux maps a program in pieces of 64 KiB, and each costs a page fault and stays resident. A
   pattern that no longer matches costs only that. */
SECTIONS {
  .text.start_up : {
    *(.text.main .text*._ZN12rekindle_vmm3run* .text.*rekindle_vmm..args* .text*._ZN12rekindle_vmm4args*)
    *(.text*._ZN12rekindle_vmm3log* .text.*rekindle_vmm..log* .text*._ZN12rekindle_vmm11nonblocking*)
    *(.text*._ZN12rekindle_vmm7process* .text*._ZN12rekindle_vmm7signals* .text*._ZN12rekindle_vmm7threads*)
    *(.text*._ZN12rekindle_vmm7sandbox* .text.*rekindle_vmm..sandbox* .text.*rekindle_vmm..error*)
    *(.text*._ZN12rekindle_vmm7monitor* .text*._ZN12rekindle_vmm7metrics* .text*._ZN12rekindle_vmm9main_loop8MainLoop*)
    *(.text*._ZN12rekindle_vmm6config2vm* .text.*rekindle_vmm..config..vm..*Clone*)
    *(.text*._ZN12rekindle_vmm3api[346]* .text*._ZN12rekindle_vmm3api10connection*)
    *(.text*._ZN12rekindle_vmm3api10operations6answer* .text.*describe_instance*)
    *(.text*._ZN13rekindle_disk2os* .text*._ZN13rekindle_disk6config9state_dir*)

    *(.text.*lexopt* .text.*8httparse* .text.*landlock* .text.*seccompiler* .text*._ZN6rustix* .text*._ZN12vmm_sys_util*)
    *(.text.*tracing* .text*._ZN10serde_json3ser* .text*._ZN10serde_json5value3ser* .text*._ZN10serde_json5value8to_value*)
    *(.text.*serde_json..value..ser..SerializeMap* .text.*serde_json..value..Value*Display*)

    /* The standard library: its generic code, and then the rest, whose names are mangled another way. */
    *(.text*._ZN5alloc7raw_vec* .text*._ZN5alloc3vec* .text*._ZN5alloc4sync* .text*._ZN5alloc5boxed*)
    *(.text*._ZN4core3ptr*drop_in_place* .text*._ZN4core3ops* .text*._ZN4core3str* .text*._ZN3std4sync*)
    *(.text*._ZN*alloc..vec..Vec*Drop* .text*._ZN*alloc..vec..Vec*Clone* .text.*core..any..Any* .text.*std..sync* .text*._ZN3std3sys*)
    *(.text*._R*7___rustc* .text*._R*5alloc7raw_vec* .text.*iter..adapters..chain* .text*._R*5alloc6string* .text*._R*5alloc3fmt* .text*._R*4core3fmt*)
    *(.text*._R*4core3str* .text*._R*3std3sys* .text*._R*3std6thread* .text*._R*3std2os* .text*._R*3std*4sync*)
    *(.text*._R*3std2fs* .text*._R*3std4path* .text*._R*3std3env* .text*._R*10std_detect*)

    /* The C library, less its many variants of each string function. */
    *crt1.o(.text) *crtbegin*.o(.text)
    *libc.a:libc[-_]*(.text*) *libc.a:dl-*(.text*) *libc.a:init-*(.text*) *libc.a:malloc.o(.text*)
    *libc.a:pthread_*(.text*) *libc.a:nptl*(.text*) *libc.a:sig*(.text*) *libc.a:clone*(.text*)
    *libc.a:mem[cms]*(.text*) *libc.a:strlen*(.text*) *libc.a:*poll*(.text*) *libc.a:clock_*(.text*)
    *libc.a:read.o(.text*) *libc.a:write.o(.text*) *libc.a:p[rw][er][ai]*(.text*) *libc.a:ioctl.o(.text*)
    *libc.a:syscall.o(.text*) *libc.a:cancellation.o(.text*) *libc.a:lowlevellock.o(.text*)
    *libc.a:errno-loc.o(.text*) *libc.a:madvise.o(.text*) *libc.a:close.o(.text*) *libc.a:getpid.o(.text*)
  }
  .text.running : {
    *(.text*._ZN12rekindle_vmm7machine[34]* .text*._ZN12rekindle_vmm7console* .text.*rekindle_vmm..console*)
    *(.text*._ZN12rekindle_vmm5pause* .text*._ZN12rekindle_vmm12start_record* .text.*x86_648platform*)
    *(.text.*rekindle_devices5block* .text.*rekindle_devices..block* .text.*rekindle_devices5queue*)
    *(.text.*rekindle_devices9transport* .text.*rekindle_devices..transport* .text.*rekindle_devices8keyboard*)
    *(.text.*rekindle_devices7written* .text.*rekindle_devices..written* .text.*rekindle_devices7limiter*)
    *(.text.*rekindle_devices6virtio* .text.*rekindle_devices8counters* .text.*rekindle_devices7service*)
    *(.text.*rekindle_disk*plain* .text.*rekindle_disk*storage* .text.*rekindle_disk*pool*)
    *(.text.*vm_memory* .text.*virtio_queue* .text.*vm_superio* .text.*kvm_ioctls* .text.*vec_deque*)
  }
} INSERT BEFORE .text;
