/* SPDX-License-Identifier: GPL-2.0 */
/* Executable memory that the monitor fills with patches. */
#include <linux/linkage.h>
#include <linux/objtool.h>
#include <asm/page_types.h>

#include "area.h"

	.text

/*
 * Patches return through this. The module loader has rewritten it for this
 * processor's mitigations, which it cannot do for code that it never sees.
 */
SYM_FUNC_START(rekindle_return)
	RET
SYM_FUNC_END(rekindle_return)

	.balign PAGE_SIZE, 0xcc
	.globl rekindle_patch_text
rekindle_patch_text:
	ANNOTATE_NOENDBR
	.fill REKINDLE_TEXT_PAGES * PAGE_SIZE, 1, 0xcc
