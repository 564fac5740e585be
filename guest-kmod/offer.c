// SPDX-License-Identifier: GPL-2.0
/* Offers the monitor memory for kernel patches. The monitor does the patching. */
#include <linux/delay.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/overflow.h>
#include <linux/sched/task.h>
#include <linux/slab.h>

#include "area.h"
#include "driver.h"

#define BOOT_PATIENCE	(30 * HZ)

static u8 patch_data[REKINDLE_DATA_PAGES * PAGE_SIZE] __aligned(PAGE_SIZE);

static void list_pages(__le64 *physical, const u8 *start, size_t pages)
{
	size_t i;

	for (i = 0; i < pages; i++)
		physical[i] = cpu_to_le64(PFN_PHYS(vmalloc_to_pfn(start + i * PAGE_SIZE)));
}

/* So that whatever starts after the module runs on a patched kernel. */
static int await_boot_patches(void)
{
	unsigned long deadline = jiffies + BOOT_PATIENCE;
	struct rekindle_status status;
	int ret;

	while (time_before(jiffies, deadline)) {
		ret = rekindle_get_status(&status);
		if (ret || !(le32_to_cpu(status.flags) & REKINDLE_PATCHES_DUE))
			return ret;
		msleep(20);
	}
	return -ETIMEDOUT;
}

int rekindle_offer(void)
{
	struct rekindle_call call = { .operation = REKINDLE_OFFER };
	struct rekindle_offer *offer;
	int ret;

	call.in_length = struct_size(offer, physical, REKINDLE_TEXT_PAGES + REKINDLE_DATA_PAGES);
	offer = kzalloc(call.in_length, GFP_KERNEL);
	if (!offer)
		return -ENOMEM;
	offer->init_task = cpu_to_le64((unsigned long)&init_task);
	offer->init_task_physical = cpu_to_le64(virt_to_phys(&init_task));
	offer->return_thunk = cpu_to_le64((unsigned long)rekindle_return);
	offer->text = cpu_to_le64((unsigned long)rekindle_patch_text);
	offer->data = cpu_to_le64((unsigned long)patch_data);
	offer->text_pages = cpu_to_le32(REKINDLE_TEXT_PAGES);
	offer->data_pages = cpu_to_le32(REKINDLE_DATA_PAGES);
	list_pages(offer->physical, rekindle_patch_text, REKINDLE_TEXT_PAGES);
	list_pages(offer->physical + REKINDLE_TEXT_PAGES, patch_data, REKINDLE_DATA_PAGES);

	call.in = offer;
	ret = rekindle_call(&call);
	kfree(offer);
	if (ret)
		return ret;
	/* A task may sleep in a patch long after its revert, so the module stays. */
	__module_get(THIS_MODULE);
	ret = rekindle_start_preloading();
	if (ret)
		pr_warn("rekindle: new processes will get their patches late: error %d\n", ret);
	return await_boot_patches();
}

void rekindle_withdraw(void)
{
	struct rekindle_offer none = { };
	struct rekindle_call call = {
		.operation = REKINDLE_OFFER,
		.in = &none,
		.in_length = sizeof(none),
	};

	rekindle_call(&call);
}
