#include "go_asm.h"
#include "textflag.h"

#define SYS_write        1
#define SYS_rt_sigaction 13
#define SYS_clone        56
#define SYS_wait4        61
#define SYS_prctl        157
#define SYS_exit_group   231

#include "guard.h"

// The kernel leaves on the stack: argc, argv, a zero, the environment, a zero.
TEXT gpuwitness_guard(SB), NOSPLIT|NOFRAME, $0
	MOVB $1, ·isGuarded(SB)

	MOVQ 0(SP), AX
	LEAQ 16(SP)(AX*8), BX

hide:
	MOVQ  (BX), AX
	ADDQ  $8, BX
	TESTQ AX, AX
	JZ    fork
	CMPW  (AX), $LETTERS_GO
	JNE   hide
	MOVB  $'~', (AX)
	JMP   hide

fork:
	// If SIGCHLD came ignored, the child's status would be thrown away.
	MOVL $SIGCHLD, DI
	LEAQ defaultAction<>(SB), SI
	XORL DX, DX
	MOVL $8, R10
	MOVL $SYS_rt_sigaction, AX
	SYSCALL

	MOVL  $SIGCHLD, DI
	XORL  SI, SI
	MOVL  $SYS_clone, AX
	SYSCALL
	TESTQ AX, AX
	JS    crashed
	JNZ   wait

	// The child. When its timeout passes, the kubelet kills only the parent.
	MOVL $PR_SET_PDEATHSIG, DI
	MOVL $SIGKILL, SI
	MOVL $SYS_prctl, AX
	SYSCALL
	JMP  _rt0_amd64_linux(SB)

wait:
	MOVQ AX, DI
	LEAQ waitStatus<>(SB), SI
	XORL DX, DX
	XORL R10, R10
	MOVL $SYS_wait4, AX
	SYSCALL

	// The second byte is the exit status, and is 0 after a signal.
	MOVBLZX waitStatus<>+1(SB), DI
	SUBL    $const_statusOffset, DI
	JGE     exit

crashed:
	MOVL $STDERR, DI
	MOVQ ·complaint+0(SB), SI
	MOVQ ·complaint+8(SB), DX
	MOVL $SYS_write, AX
	SYSCALL

	MOVL  $1, DI
	MOVQ  16(SP), AX  // argv[1]
	TESTQ AX, AX
	JZ    exit
	CMPL  (AX), $LETTERS_chec
	JEQ   exit
	CMPL  (AX), $LETTERS_inst
	JEQ   exit
	MOVL  $0, DI

exit:
	MOVL $SYS_exit_group, AX
	SYSCALL
	UNDEF
