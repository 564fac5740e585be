// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/rekindle, through which an agent gets the service patches.
 *
 * The file holds the monitor's orders. It polls as readable once they differ
 * from those last read from its start, and a read further on then fails with
 * ESTALE. Each write is one report. The module looks into neither.
 */
#include <linux/capability.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "driver.h"

/* The generation that a file has read is kept as its private data. */
static unsigned long generation_of(struct file *file)
{
	return (unsigned long)READ_ONCE(file->private_data);
}

static int orders_open(struct inode *inode, struct file *file)
{
	file->private_data = NULL;
	return capable(CAP_SYS_ADMIN) ? 0 : -EPERM;
}

static ssize_t orders_read(struct file *file, char __user *buf, size_t count, loff_t *position)
{
	struct rekindle_call call = {
		.operation = REKINDLE_GET_ORDERS,
		.out = kmalloc(REKINDLE_DATA_BYTES, GFP_KERNEL),
		.out_length = min_t(size_t, count, REKINDLE_DATA_BYTES),
		.offset = *position,
	};
	int ret;

	if (!call.out)
		return -ENOMEM;
	ret = rekindle_call(&call);
	if (ret < 0)
		goto out;
	if (!*position) {
		/* First, so that no process starts unpatched behind the agent's back. */
		int error = rekindle_update_preloads();

		if (error) {
			ret = error;
			goto out;
		}
		WRITE_ONCE(file->private_data, (void *)(unsigned long)call.generation);
	}
	if (call.generation != generation_of(file))
		ret = -ESTALE;
	else if (copy_to_user(buf, call.out, ret))
		ret = -EFAULT;
	else
		*position += ret;
out:
	kfree(call.out);
	return ret;
}

static ssize_t orders_write(struct file *file, const char __user *buf, size_t count,
			    loff_t *position)
{
	struct rekindle_call call = { .operation = REKINDLE_REPORT, .in_length = count };
	int ret;

	if (count > REKINDLE_DATA_BYTES)
		return -EMSGSIZE;
	call.in = memdup_user(buf, count);
	if (IS_ERR(call.in))
		return PTR_ERR(call.in);
	ret = rekindle_call(&call);
	kfree(call.in);
	return ret ?: (ssize_t)count;
}

static __poll_t orders_poll(struct file *file, poll_table *wait)
{
	struct rekindle_status status;

	poll_wait(file, &rekindle_changed, wait);
	if (rekindle_get_status(&status))
		return EPOLLERR;
	if (le64_to_cpu(status.orders_generation) != generation_of(file))
		return EPOLLIN | EPOLLRDNORM;
	return 0;
}

const struct file_operations rekindle_orders_fops = {
	.owner = THIS_MODULE,
	.open = orders_open,
	.read = orders_read,
	.write = orders_write,
	.poll = orders_poll,
	.llseek = no_seek_end_llseek,
};
