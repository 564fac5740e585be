// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
/*
 * The guard: refuses whatever would let code run that IMA has not measured.
 *
 * IMA hashes a file once, and again only if it notices a change. So a file may
 * run only where the guard sees each writer, and after a writer only if IMA
 * hashes it anew. docs/attestation.md lists what a guest is refused.
 */
#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/magic.h>
#include <linux/mman.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_tracing.h>

#include "kernel.h"

#define MAX_FILES	(1 << 17)
#define MAX_DISKS	1024
#define MAX_OVERLAYS	2
#define NAME_BYTES	992

#define MAP(name, kind, entries, flags, key_type, value_type)	\
	struct {						\
		__uint(type, BPF_MAP_TYPE_##kind);		\
		__uint(max_entries, entries);			\
		__uint(map_flags, flags);			\
		__uint(key_size, sizeof(key_type));		\
		__uint(value_size, sizeof(value_type));		\
	} name SEC(".maps")

/* The first three are set by the witness: see `Setting` in guard.rs. */
enum setting { WITNESS, LAST_ID, PATCH_DEVICE, HAS_A_DISK_RUN, SETTINGS };

enum disk_use { HAS_RUN = 1, WAS_WRITTEN };

/*
 * On an overlay, IMA measures one inode and writers change another, which
 * holds the data. Elsewhere one inode has both parts.
 */
struct file_state {
	/* Of the inode that holds the data. */
	__u64 writes;
	__u64 has_run;
	__u64 was_shared;
	/* Of the measured one: the data's inode, and its state when IMA last agreed. */
	__u64 data;
	__u64 known_writes;
	__u64 known_version;
	__u64 hashes;
};

/* As `NamedFile` reads it. */
struct named_file {
	__u8 sha256[32];
	char name[NAME_BYTES];
};

MAP(settings, ARRAY, SETTINGS, 0, __u32, __u32);
MAP(files, HASH, MAX_FILES, BPF_F_NO_PREALLOC, void *, struct file_state);
MAP(disks, HASH, MAX_DISKS, BPF_F_NO_PREALLOC, __u32, __u32);
/* Measurements on their way to the TPM. */
MAP(queued, LRU_HASH, 256, 0, void *, struct named_file);
/* The one that is in the TPM now. The monitor reads it from this page. */
MAP(measuring, ARRAY, 1, BPF_F_MMAPABLE, __u32, struct named_file);

static __always_inline __u32 setting(__u32 which)
{
	__u32 *value = bpf_map_lookup_elem(&settings, &which);

	return value ? *value : 0;
}

static __always_inline bool is_witness(void)
{
	return bpf_get_current_pid_tgid() >> 32 == setting(WITNESS);
}

/* NULL if the table is full. It lasts as long as the inode. */
static __always_inline struct file_state *track(struct inode *inode)
{
	struct file_state *state = bpf_map_lookup_elem(&files, &inode);
	const struct file_state fresh = {};

	if (state)
		return state;
	bpf_map_update_elem(&files, &inode, &fresh, BPF_NOEXIST);
	return bpf_map_lookup_elem(&files, &inode);
}

/* A disk either runs code or is written past its file system. Whichever comes first stands. */
static __always_inline bool use_disk(__u32 device, __u32 use)
{
	__u32 disk = DISK_OF(device);
	__u32 *first = bpf_map_lookup_elem(&disks, &disk);

	if (!first) {
		bpf_map_update_elem(&disks, &disk, &use, BPF_NOEXIST);
		first = bpf_map_lookup_elem(&disks, &disk);
	}
	return first && *first == use;
}

static __always_inline bool is_in_memory(unsigned long magic)
{
	return magic == TMPFS_MAGIC || magic == RAMFS_MAGIC;
}

/* Elsewhere, as on FUSE or a loop device, data can change with no writer to be seen. */
static __always_inline bool is_on_sound_disk(struct super_block *sb)
{
	const __u32 key = HAS_A_DISK_RUN, yes = 1;
	struct gendisk *disk = BPF_CORE_READ(sb, s_bdev, bd_disk);
	__u32 device = BPF_CORE_READ(sb, s_dev);
	char name[2] = {};

	bpf_core_read(name, sizeof(name), &disk->disk_name);
	if (name[0] != 'v' || name[1] != 'd' || IS_EXTENDED(device) ||
	    BPF_CORE_READ(sb, s_magic) == FUSE_SUPER_MAGIC)
		return false;
	if (!setting(HAS_A_DISK_RUN))
		bpf_map_update_elem(&settings, &key, &yes, BPF_ANY);
	return use_disk(device, HAS_RUN);
}

/*
 * A file that was opened before its copy-up maps the lower data, while IMA
 * reads the upper. So no copy-up may have come, and none that changes anything
 * may follow. Whoever can reach the upper layer itself could still do that.
 */
static __always_inline bool is_sound_overlay(struct inode *overlay, struct inode *data)
{
	struct file_state *state = track(overlay);
	struct dentry *upper = NULL;

	if (!state || BPF_CORE_READ(overlay, i_sb, s_user_ns, level))
		return false;
	__sync_lock_test_and_set(&state->has_run, 1);
	/* ovl_inode.__upperdentry, whose type is a module's. */
	bpf_probe_read_kernel(&upper, sizeof(upper), (void *)overlay + bpf_core_type_size(struct inode));
	return !upper || BPF_CORE_READ(upper, d_inode) == data;
}

static __always_inline bool is_sealed(struct inode *inode)
{
	struct shmem_inode_info *info =
		(void *)inode - bpf_core_field_offset(struct shmem_inode_info, vfs_inode);

	return (BPF_CORE_READ(info, seals) & CONTENT_SEALS) == CONTENT_SEALS;
}

/* The lowest bit only says whether anybody has asked. */
static __always_inline __u64 version_of(struct inode *inode)
{
	return BPF_CORE_READ(inode, i_version.counter) >> 1;
}

/* After a writer: whether the file is as it was, or else IMA has dropped its digest. */
static __always_inline bool will_ima_be_right(struct file *file, struct file_state *measured,
					      struct inode *data)
{
	struct super_block *sb = BPF_CORE_READ(data, i_sb);
	unsigned long magic = BPF_CORE_READ(sb, s_magic);
	__u64 hashes = measured->hashes;
	__u8 digest[32];

	if ((magic == EXT4_SUPER_MAGIC || magic == TMPFS_MAGIC) &&
	    BPF_CORE_READ(sb, s_flags) & SB_I_VERSION && measured->known_version == version_of(data))
		return true;
	/* It hashes only if it has no digest. */
	bpf_ima_file_hash(file, digest, sizeof(digest));
	return *(volatile __u64 *)&measured->hashes != hashes;
}

/*
 * The file is open for reading, so from the moment that `has_run` is set, no
 * new writer gets in. One that is in already has raised i_writecount.
 */
static __always_inline int admit_code(struct file *file)
{
	struct inode *inode = BPF_CORE_READ(file, f_inode), *data = inode;
	struct super_block *sb = BPF_CORE_READ(inode, i_sb);
	unsigned long magic = BPF_CORE_READ(sb, s_magic);
	unsigned short kind = BPF_CORE_READ(inode, i_mode) & S_IFMT;
	struct file_state *measured, *state;
	struct file *lower = file;
	bool is_known;
	__u64 writes;

	/* IMA measures no device. That one gives anonymous memory. */
	if (kind != S_IFREG)
		return kind == S_IFCHR && BPF_CORE_READ(inode, i_rdev) == DEV_ZERO ? 0 : -EACCES;
	/* The writers of a memfd are never counted. */
	if (BPF_CORE_READ(sb, s_flags) & SB_KERNMOUNT)
		return magic == TMPFS_MAGIC && is_sealed(inode) ? 0 : -EACCES;
	for (int depth = 0; depth < MAX_OVERLAYS && magic == OVERLAYFS_SUPER_MAGIC; depth++) {
		struct inode *overlay = data;

		lower = BPF_CORE_READ(lower, private_data);
		data = BPF_CORE_READ(lower, f_inode);
		if (!is_sound_overlay(overlay, data))
			return -EACCES;
		sb = BPF_CORE_READ(data, i_sb);
		magic = BPF_CORE_READ(sb, s_magic);
	}
	if (!is_in_memory(magic) && !is_on_sound_disk(sb))
		return -EACCES;
	if (BPF_CORE_READ(file, f_mode) & FMODE_WRITE)
		return -ETXTBSY;

	measured = track(inode);
	state = track(data);
	if (!measured || !state)
		return -ENFILE;
	__sync_lock_test_and_set(&state->has_run, 1);
	writes = state->writes;
	is_known = measured->data == (__u64)data;
	if (is_known && measured->known_writes == writes)
		return 0;

	if (BPF_CORE_READ(data, i_writecount.counter) > 0 ||
	    BPF_CORE_READ(inode, i_writecount.counter) > 0)
		return -ETXTBSY;
	if (state->was_shared)
		return -EACCES;
	/* Another task may have had IMA hash it meanwhile. */
	if (is_known && !will_ima_be_right(file, measured, data) &&
	    *(volatile __u64 *)&measured->known_writes != writes)
		return -EACCES;
	measured->known_version = version_of(data);
	measured->known_writes = writes;
	measured->data = (__u64)data;
	return 0;
}

/* The second look catches a reader that came before it could see this writer. */
static __always_inline int admit_writer(struct inode *inode)
{
	struct file_state *state = bpf_map_lookup_elem(&files, &inode);

	if (!state || !state->has_run)
		return 0;
	if (BPF_CORE_READ(inode, i_readcount.counter) > 0)
		return -ETXTBSY;
	__sync_fetch_and_add(&state->writes, 1);
	return BPF_CORE_READ(inode, i_readcount.counter) > 0 ? -ETXTBSY : 0;
}

/* The first writes to a process's code. The second would turn off the hooks of this guard. */
static __always_inline bool is_barred_in_proc(struct file *file)
{
	char name[16] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), BPF_CORE_READ(file, f_path.dentry, d_name.name));
	return (name[0] == 'm' && name[1] == 'e' && name[2] == 'm' && !name[3]) ||
	       (name[0] == 'f' && name[1] == 't' && name[2] == 'r' && name[7] == 'e');
}

SEC("lsm.s/bprm_check_security")
int BPF_PROG(bprm_check_security, struct linux_binprm *program)
{
	return admit_code(program->file);
}

SEC("lsm.s/kernel_read_file")
int BPF_PROG(kernel_read_file, struct file *file)
{
	return admit_code(file);
}

SEC("lsm.s/mmap_file")
int BPF_PROG(mmap_file, struct file *file, unsigned long asked, unsigned long access,
	     unsigned long flags)
{
	struct file_state *state;
	struct super_block *sb;
	struct file *lower = file;

	if (!file)
		return 0;
	if (access & PROT_EXEC)
		return admit_code(file);
	if (!(flags & MAP_SHARED) || !(BPF_CORE_READ(file, f_mode) & FMODE_WRITE))
		return 0;

	/* In memory, nothing notices a write to a mapping, and its pages can stay pinned after it. */
	for (int depth = 0; depth <= MAX_OVERLAYS; depth++) {
		sb = BPF_CORE_READ(lower, f_inode, i_sb);
		if (BPF_CORE_READ(sb, s_magic) != OVERLAYFS_SUPER_MAGIC)
			break;
		lower = BPF_CORE_READ(lower, private_data);
	}
	if (!is_in_memory(BPF_CORE_READ(sb, s_magic)) || BPF_CORE_READ(sb, s_flags) & SB_KERNMOUNT)
		return 0;
	state = track(BPF_CORE_READ(lower, f_inode));
	if (!state)
		return -ENFILE;
	state->was_shared = 1;
	return 0;
}

SEC("lsm/file_open")
int BPF_PROG(file_open, struct file *file)
{
	struct inode *inode = file->f_inode;

	if (!(file->f_mode & FMODE_WRITE))
		return 0;
	switch (inode->i_mode & S_IFMT) {
	case S_IFCHR:
		/* Whoever writes there can say that a patch is applied. */
		return inode->i_rdev && inode->i_rdev == setting(PATCH_DEVICE) && !is_witness() ? -EPERM : 0;
	case S_IFBLK:
		/* Until then the initrd runs, which may have to check a file system. */
		if (!setting(HAS_A_DISK_RUN))
			return 0;
		return !IS_EXTENDED(inode->i_rdev) && use_disk(inode->i_rdev, WAS_WRITTEN) ? 0 : -EBUSY;
	}
	if (inode->i_sb->s_magic == PROC_SUPER_MAGIC)
		return is_barred_in_proc(file) && !is_witness() ? -EPERM : 0;
	return admit_writer(inode);
}

/* truncate() opens nothing. Later kernels have one more argument in front of these two. */
SEC("lsm/inode_setattr")
int inode_setattr(void *context)
{
	int count = bpf_get_func_arg_cnt(context);
	__u64 dentry = 0, change = 0;

	bpf_get_func_arg(context, count - 2, &dentry);
	bpf_get_func_arg(context, count - 1, &change);
	if (!(BPF_CORE_READ((struct iattr *)change, ia_valid) & ATTR_SIZE))
		return 0;
	return admit_writer(BPF_CORE_READ((struct dentry *)dentry, d_inode));
}

/* These give a file another's blocks, and leave its version as it was. */
static __always_inline int admit_ioctl(struct file *file, unsigned int command)
{
	if (IOCTL_OF(command) != EXT4_IOC_MOVE_EXT && IOCTL_OF(command) != EXT4_IOC_SWAP_BOOT)
		return 0;
	return file->f_inode->i_sb->s_magic == EXT4_SUPER_MAGIC ? -EPERM : 0;
}

SEC("lsm/file_ioctl")
int BPF_PROG(file_ioctl, struct file *file, unsigned int command)
{
	return admit_ioctl(file, command);
}

SEC("lsm/file_ioctl_compat")
int BPF_PROG(file_ioctl_compat, struct file *file, unsigned int command)
{
	return admit_ioctl(file, command);
}

SEC("lsm/inode_free_security")
int BPF_PROG(inode_free_security, struct inode *inode)
{
	if ((inode->i_mode & S_IFMT) == S_IFREG)
		bpf_map_delete_elem(&files, &inode);
	return 0;
}

/* Also asked for /proc/PID/mem, process_vm_writev() and pidfd_getfd(). */
SEC("lsm/ptrace_access_check")
int BPF_PROG(ptrace_access_check, struct task_struct *task, unsigned int mode)
{
	if (is_witness())
		return 0;
	return mode & PTRACE_MODE_ATTACH || task->tgid == setting(WITNESS) ? -EPERM : 0;
}

SEC("lsm/ptrace_traceme")
int BPF_PROG(ptrace_traceme)
{
	return -EPERM;
}

/* Its end would be a violation, which no `kill -1` should cause. */
SEC("lsm/task_kill")
int BPF_PROG(task_kill, struct task_struct *task)
{
	return task->tgid == setting(WITNESS) && !is_witness() ? -EPERM : 0;
}

/* A module, a kernel or firmware from memory, which IMA does not measure. */
SEC("lsm/kernel_load_data")
int BPF_PROG(kernel_load_data)
{
	return -EPERM;
}

/* As lockdown=integrity, except that a module is measured in place of being signed. */
SEC("lsm/locked_down")
int BPF_PROG(locked_down, unsigned int reason)
{
	if (reason == bpf_core_enum_value(enum lockdown_reason, LOCKDOWN_MODULE_SIGNATURE))
		return 0;
	return reason < bpf_core_enum_value(enum lockdown_reason, LOCKDOWN_INTEGRITY_MAX) ? -EPERM : 0;
}

/* Hides these maps and programs. */
SEC("lsm/bpf")
int BPF_PROG(bpf, int command, const void *arguments)
{
	__u32 id = 0;

	if (command != BPF_MAP_GET_FD_BY_ID && command != BPF_PROG_GET_FD_BY_ID &&
	    command != BPF_LINK_GET_FD_BY_ID)
		return 0;
	bpf_probe_read_kernel(&id, sizeof(id), arguments);
	return id <= setting(LAST_ID) ? -ENOENT : 0;
}

SEC("fentry/ima_calc_file_hash")
int BPF_PROG(ima_calc_file_hash, struct file *file)
{
	struct inode *inode = file->f_inode;
	struct file_state *state = bpf_map_lookup_elem(&files, &inode);

	if (state)
		__sync_fetch_and_add(&state->hashes, 1);
	return 0;
}

/* A measurement is a hash of the file's digest, so it tells the attester neither that nor the name. */
SEC("fentry/ima_add_template_entry")
int BPF_PROG(ima_add_template_entry, struct ima_template_entry *entry, int is_violation,
	     const char *operation, struct inode *inode, const char *name)
{
	const __u32 first = 0;
	struct named_file *file = bpf_map_lookup_elem(&measuring, &first);
	void *key = BPF_CORE_READ(entry, digests);
	__u8 *field;

	/* An entry is too large for the stack, so it starts as a copy of any other. */
	if (!file || bpf_map_update_elem(&queued, &key, file, BPF_ANY))
		return 0;
	file = bpf_map_lookup_elem(&queued, &key);
	if (!file)
		return 0;
	bpf_probe_read_kernel(&field, sizeof(field),
			      (void *)entry + bpf_core_field_offset(entry->template_data));
	bpf_probe_read_kernel(file->sha256, sizeof(file->sha256), field + sizeof("sha256:"));
	bpf_probe_read_kernel_str(file->name, sizeof(file->name), name);
	return 0;
}

/* IMA makes these calls one at a time. */
SEC("fentry/tpm_pcr_extend")
int BPF_PROG(tpm_pcr_extend, void *chip, __u32 pcr, void *digests)
{
	const __u32 first = 0;
	struct named_file *file = bpf_map_lookup_elem(&queued, &digests);

	if (file)
		bpf_map_update_elem(&measuring, &first, file, BPF_ANY);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
