/* SPDX-License-Identifier: GPL-2.0 */
/* What the files of the module share. */
#ifndef REKINDLE_DRIVER_H
#define REKINDLE_DRIVER_H

#include <linux/fs.h>
#include <linux/sysfs.h>
#include <linux/wait.h>

#include "rekindle.h"

/* One request. Buffers may be NULL, and hold REKINDLE_DATA_BYTES at most. */
struct rekindle_call {
	enum rekindle_operation operation;
	const void *in;
	size_t in_length;
	void *out;
	size_t out_length;
	u64 offset;
	u64 generation;		/* of the answer */
};

/* Returns how much of @out was filled, or an error. */
int rekindle_call(struct rekindle_call *call);
int rekindle_get_status(struct rekindle_status *status);

/* Woken at each notification. */
extern wait_queue_head_t rekindle_changed;

extern const struct attribute_group *rekindle_groups[];
void rekindle_announce(struct device *dev, const struct rekindle_status *old,
		       const struct rekindle_status *new);

extern const struct file_operations rekindle_orders_fops;

int rekindle_offer(void);
void rekindle_withdraw(void);

int rekindle_start_preloading(void);
int rekindle_update_preloads(void);

/* In area.S. */
void rekindle_return(void);
extern const u8 rekindle_patch_text[];

#endif
