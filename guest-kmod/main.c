// SPDX-License-Identifier: GPL-2.0
/* Finds the monitor's device, and carries requests to it. */
#include <linux/acpi.h>
#include <linux/io.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/platform_device.h>

#include "driver.h"

DECLARE_WAIT_QUEUE_HEAD(rekindle_changed);

/* A machine has one such device. The lock guards the page. */
static DEFINE_MUTEX(request_lock);
static struct rekindle_request *request;
static void __iomem *doorbell;

/* What user space was last told of. */
static DEFINE_MUTEX(announced_lock);
static struct rekindle_status announced;

static struct miscdevice rekindle_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "rekindle",
	.mode = 0600,
	.fops = &rekindle_orders_fops,
	.groups = rekindle_groups,
};

static int to_errno(u32 result)
{
	switch (result) {
	case REKINDLE_OK:
		return 0;
	case REKINDLE_INVALID:
		return -EINVAL;
	case REKINDLE_OFF:
		return -EOPNOTSUPP;
	case REKINDLE_BUSY:
		return -EBUSY;
	default:
		return -EPROTO;
	}
}

int rekindle_call(struct rekindle_call *call)
{
	int ret;

	mutex_lock(&request_lock);
	request->magic = cpu_to_le32(REKINDLE_MAGIC);
	request->version = cpu_to_le16(REKINDLE_VERSION);
	request->operation = cpu_to_le16(call->operation);
	request->result = cpu_to_le32(REKINDLE_UNKNOWN);
	request->length = cpu_to_le32(call->in_length);
	request->offset = cpu_to_le64(call->offset);
	if (call->in)
		memcpy(request->data, call->in, call->in_length);

	writeq(virt_to_phys(request), doorbell);

	ret = to_errno(le32_to_cpu(request->result));
	if (!ret && call->out) {
		ret = min_t(size_t, le32_to_cpu(request->length), call->out_length);
		memcpy(call->out, request->data, ret);
		call->generation = le64_to_cpu(request->generation);
	}
	mutex_unlock(&request_lock);
	return ret;
}

int rekindle_get_status(struct rekindle_status *status)
{
	struct rekindle_call call = {
		.operation = REKINDLE_GET_STATUS,
		.out = status,
		.out_length = sizeof(*status),
	};
	int ret;

	memset(status, 0, sizeof(*status));
	ret = rekindle_call(&call);
	status->name[sizeof(status->name) - 1] = '\0';
	return min(ret, 0);
}

static void rekindle_notify(acpi_handle handle, u32 event, void *context)
{
	struct rekindle_status status;

	mutex_lock(&announced_lock);
	if (!rekindle_get_status(&status)) {
		rekindle_announce(rekindle_misc.this_device, &announced, &status);
		announced = status;
	}
	mutex_unlock(&announced_lock);
	/* The agent's next read fails if this does. */
	rekindle_update_preloads();
	wake_up_all(&rekindle_changed);
}

static void stop_listening(void *handle)
{
	acpi_remove_notify_handler(handle, ACPI_DEVICE_NOTIFY, rekindle_notify);
}

static void remove_misc(void *misc)
{
	misc_deregister(misc);
}

static void forget_device(void *unused)
{
	doorbell = NULL;
}

static int rekindle_probe(struct platform_device *pdev)
{
	struct device *dev = &pdev->dev;
	acpi_handle handle = ACPI_HANDLE(dev);
	void __iomem *registers;
	int ret;

	BUILD_BUG_ON(sizeof(*request) != PAGE_SIZE);
	if (doorbell)
		return -EBUSY;
	registers = devm_platform_ioremap_resource(pdev, 0);
	if (IS_ERR(registers))
		return PTR_ERR(registers);
	request = (void *)devm_get_free_pages(dev, GFP_KERNEL | __GFP_ZERO, 0);
	if (!request)
		return -ENOMEM;
	doorbell = registers;
	ret = devm_add_action_or_reset(dev, forget_device, NULL);
	if (ret)
		return ret;

	ret = rekindle_get_status(&announced);
	if (ret)
		return dev_err_probe(dev, ret, "the monitor does not speak version %d\n",
				     REKINDLE_VERSION);

	rekindle_misc.parent = dev;
	rekindle_misc.minor = MISC_DYNAMIC_MINOR;
	ret = misc_register(&rekindle_misc);
	if (!ret)
		ret = devm_add_action_or_reset(dev, remove_misc, &rekindle_misc);
	if (ret)
		return ret;

	if (ACPI_FAILURE(acpi_install_notify_handler(handle, ACPI_DEVICE_NOTIFY,
						     rekindle_notify, NULL)))
		return -ENODEV;
	ret = devm_add_action_or_reset(dev, stop_listening, handle);
	if (ret)
		return ret;
	/* A change may have come before the handler did. */
	rekindle_notify(handle, 0, NULL);

	if (le32_to_cpu(announced.flags) & REKINDLE_PATCHING) {
		ret = rekindle_offer();
		if (ret)
			dev_warn(dev, "kernel patches may be missing: error %d\n", ret);
	}
	return 0;
}

/* After a kexec, the memory that was offered is another kernel's. */
static void rekindle_shutdown(struct platform_device *pdev)
{
	rekindle_withdraw();
}

static const struct acpi_device_id rekindle_ids[] = {
	{ REKINDLE_ACPI_ID },
	{ }
};
MODULE_DEVICE_TABLE(acpi, rekindle_ids);

static struct platform_driver rekindle_driver = {
	.probe = rekindle_probe,
	.shutdown = rekindle_shutdown,
	.driver = {
		.name = "rekindle",
		.acpi_match_table = rekindle_ids,
		/* An open file holds the module, and so the device. */
		.suppress_bind_attrs = true,
	},
};
module_platform_driver(rekindle_driver);

MODULE_DESCRIPTION("Release, healing and live patches of a Rekindle guest");
MODULE_LICENSE("GPL");
