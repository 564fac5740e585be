// SPDX-License-Identifier: GPL-2.0
/* The attributes in /sys/class/misc/rekindle, and the uevents of their changes. */
#include <linux/device.h>
#include <linux/kernel.h>
#include <linux/kobject.h>
#include <linux/string.h>

#include "driver.h"

static const char *healing_name(const struct rekindle_status *status)
{
	static const char * const names[] = {
		[REKINDLE_HEALING_OFF] = "off",
		[REKINDLE_HEALING_DELAYED] = "delayed",
		[REKINDLE_HEALING_STANDBY] = "standby",
		[REKINDLE_HEALING_CHECKING] = "checking",
		[REKINDLE_HEALING_HEALING] = "healing",
		[REKINDLE_HEALING_WHOLE] = "whole",
		[REKINDLE_HEALING_FAILED] = "failed",
	};
	u32 state = le32_to_cpu(status->healing);

	return state < ARRAY_SIZE(names) ? names[state] : "unknown";
}

/* The share of the disk that is known to be right. */
static u64 progress(const struct rekindle_status *status)
{
	u64 sound = le64_to_cpu(status->checked_blocks) - le64_to_cpu(status->wrong_blocks);
	u64 total = le64_to_cpu(status->total_blocks);

	return total ? sound * 100 / total : 0;
}

static int get_drive(struct rekindle_status *status)
{
	int ret = rekindle_get_status(status);

	if (!ret && !(le32_to_cpu(status->flags) & REKINDLE_HAS_DRIVE))
		return -ENODATA;
	return ret;
}

/* An attribute of the drive, printed from the fresh status @s. */
#define DRIVE_ATTR(_name, ...)							\
static ssize_t _name##_show(struct device *dev, struct device_attribute *attr,	\
			    char *buf)						\
{										\
	struct rekindle_status s;						\
										\
	return get_drive(&s) ?: sysfs_emit(buf, __VA_ARGS__);			\
}										\
static DEVICE_ATTR_RO(_name)

DRIVE_ATTR(release, "%s:%llu\n", s.name, le64_to_cpu(s.version));
DRIVE_ATTR(root_hash, "%32phN\n", s.root_hash);
DRIVE_ATTR(healing, "%s\n", healing_name(&s));
DRIVE_ATTR(progress, "%llu\n", progress(&s));
DRIVE_ATTR(total_blocks, "%llu\n", le64_to_cpu(s.total_blocks));
DRIVE_ATTR(checked_blocks, "%llu\n", le64_to_cpu(s.checked_blocks));
DRIVE_ATTR(wrong_blocks, "%llu\n", le64_to_cpu(s.wrong_blocks));
DRIVE_ATTR(repaired_blocks, "%llu\n", le64_to_cpu(s.repaired_blocks));

static ssize_t staged_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct rekindle_status s;
	int ret = get_drive(&s);

	if (ret)
		return ret;
	if (!s.staged_version)
		return sysfs_emit(buf, "\n");
	return sysfs_emit(buf, "%s:%llu\n", s.name, le64_to_cpu(s.staged_version));
}
static DEVICE_ATTR_RO(staged);

static ssize_t patching_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct rekindle_status s;

	return rekindle_get_status(&s) ?:
	       sysfs_emit(buf, "%d\n", !!(le32_to_cpu(s.flags) & REKINDLE_PATCHING));
}
static DEVICE_ATTR_RO(patching);

static ssize_t heal_first_store(struct device *dev, struct device_attribute *attr,
				const char *buf, size_t count)
{
	struct rekindle_range range;
	struct rekindle_call call = {
		.operation = REKINDLE_HEAL_FIRST,
		.in = &range,
		.in_length = sizeof(range),
	};
	u64 offset, length;
	char extra;

	if (sscanf(buf, "%llu %llu %c", &offset, &length, &extra) != 2)
		return -EINVAL;
	range.offset = cpu_to_le64(offset);
	range.length = cpu_to_le64(length);
	return rekindle_call(&call) ?: (ssize_t)count;
}
static DEVICE_ATTR_WO(heal_first);

static struct attribute *rekindle_attrs[] = {
	&dev_attr_release.attr,
	&dev_attr_root_hash.attr,
	&dev_attr_healing.attr,
	&dev_attr_progress.attr,
	&dev_attr_total_blocks.attr,
	&dev_attr_checked_blocks.attr,
	&dev_attr_wrong_blocks.attr,
	&dev_attr_repaired_blocks.attr,
	&dev_attr_staged.attr,
	&dev_attr_patching.attr,
	&dev_attr_heal_first.attr,
	NULL
};

static const struct attribute_group rekindle_group = {
	.attrs = rekindle_attrs,
};

const struct attribute_group *rekindle_groups[] = { &rekindle_group, NULL };

/* Tells both those who poll the attribute and those who listen for uevents. */
static __printf(3, 4) void changed(struct device *dev, const char *name, const char *format, ...)
{
	char event[32], value[320];
	char *environment[3] = { event, value, NULL };
	va_list arguments;
	int prefix;

	snprintf(event, sizeof(event), "REKINDLE_EVENT=%s", name);
	prefix = scnprintf(value, sizeof(value), "REKINDLE_VALUE=");
	va_start(arguments, format);
	vsnprintf(value + prefix, sizeof(value) - prefix, format, arguments);
	va_end(arguments);
	sysfs_notify(&dev->kobj, NULL, name);
	kobject_uevent_env(&dev->kobj, KOBJ_CHANGE, environment);
}

void rekindle_announce(struct device *dev, const struct rekindle_status *old,
		       const struct rekindle_status *new)
{
	if (old->version != new->version || strcmp(old->name, new->name))
		changed(dev, "release", "%s:%llu", new->name, le64_to_cpu(new->version));
	if (progress(old) != progress(new))
		changed(dev, "progress", "%llu", progress(new));
	if (old->healing != new->healing)
		changed(dev, "healing", "%s", healing_name(new));
	if (old->staged_version == new->staged_version)
		return;
	if (new->staged_version)
		changed(dev, "staged", "%s:%llu", new->name, le64_to_cpu(new->staged_version));
	else
		changed(dev, "staged", "%s", "");
}
