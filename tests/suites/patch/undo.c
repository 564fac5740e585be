// SPDX-License-Identifier: GPL-2.0
/* Undoes a patch as a rootkit would: puts the no-op back, through a second mapping of the page. */
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/vmalloc.h>

static unsigned long function;
module_param(function, ulong, 0);

static int __init undo(void)
{
	u8 *site = (u8 *)function + (IS_ENABLED(CONFIG_X86_KERNEL_IBT) ? 4 : 0);
	struct page *page = virt_to_page(site);
	u8 *writable = vmap(&page, 1, VM_MAP, PAGE_KERNEL);

	if (!writable || *site != 0xe9)
		return -EINVAL;
	memcpy(writable + offset_in_page(site), "\x0f\x1f\x44\x00\x00", 5);
	vunmap(writable);
	return 0;
}
module_init(undo);
MODULE_LICENSE("GPL");
