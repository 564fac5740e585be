/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */
/* What the guard reads of the kernel. The loader finds each field by its name, in the kernel's BTF. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct {
	int counter;
} atomic_t;

typedef struct {
	__s64 counter;
} atomic64_t;

struct gendisk {
	char disk_name[32];
};

struct block_device {
	struct gendisk *bd_disk;
};

struct user_namespace {
	int level;
};

struct super_block {
	__u32 s_dev;
	unsigned long s_flags;
	unsigned long s_magic;
	struct block_device *s_bdev;
	struct user_namespace *s_user_ns;
};

struct inode {
	unsigned short i_mode;
	struct super_block *i_sb;
	__u32 i_rdev;
	atomic64_t i_version;
	atomic_t i_writecount;
	atomic_t i_readcount;
};

struct shmem_inode_info {
	unsigned int seals;
	struct inode vfs_inode;
};

struct qstr {
	const unsigned char *name;
};

struct dentry {
	struct qstr d_name;
	struct inode *d_inode;
};

struct path {
	struct dentry *dentry;
};

struct file {
	struct path f_path;
	struct inode *f_inode;
	unsigned int f_mode;
	void *private_data;
};

struct iattr {
	unsigned int ia_valid;
};

struct linux_binprm {
	struct file *file;
};

struct task_struct {
	int tgid;
};

struct ima_field_data {
	__u8 *data;
};

struct ima_template_entry {
	void *digests;
	struct ima_field_data template_data[];
};

#pragma clang attribute pop

enum lockdown_reason {
	LOCKDOWN_MODULE_SIGNATURE,
	LOCKDOWN_INTEGRITY_MAX,
};

#define ATTR_SIZE		(1 << 3)
#define FMODE_WRITE		(1 << 1)
#define PTRACE_MODE_ATTACH	(1 << 1)
#define SB_KERNMOUNT		(1 << 22)
#define SB_I_VERSION		(1 << 23)

#define S_IFMT			0170000
#define S_IFREG			0100000
#define S_IFBLK			0060000
#define S_IFCHR			0020000

#define DEVICE(major, minor)	((major) << 20 | (minor))
#define DEV_ZERO		DEVICE(1, 5)
/* A virtio disk has 16 minors, and any further partitions have this major. */
#define DISK_OF(device)		((device) & ~15)
#define IS_EXTENDED(device)	((device) >> 20 == 259)

/* F_SEAL_SHRINK, F_SEAL_GROW and F_SEAL_WRITE. */
#define CONTENT_SEALS		0xe
/* Without the size and the direction. */
#define IOCTL_OF(command)	((command) & 0xffff)
#define EXT4_IOC_MOVE_EXT	('f' << 8 | 15)
#define EXT4_IOC_SWAP_BOOT	('f' << 8 | 17)
