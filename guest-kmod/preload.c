// SPDX-License-Identifier: GPL-2.0
/*
 * Puts service patches into a program or a library as it is mapped, and so
 * before any of its code runs. The agent patches what is running already.
 *
 * The patches come straight from the monitor, so no process can add one. A
 * failure here is left for the agent to find and report.
 */
#include <linux/elf.h>
#include <linux/kprobes.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/rwsem.h>
#include <linux/sched.h>
#include <linux/slab.h>

#include "driver.h"

#ifdef CONFIG_KPROBES

#define JUMP_OPCODE	0xe9
#define MAX_TABLE_BYTES	SZ_16M
#define MAX_NOTE_BYTES	256
#define MAX_PLACES	256
/* Marks the call that mmap_and_patch() makes itself. No flag of mmap has it. */
#define MAP_IS_OURS	BIT(63)

struct elf_head {
	struct elf64_hdr header;
	u8 rest[SZ_2K - sizeof(struct elf64_hdr)];
};

/* A part of an ELF file that has just been mapped. */
struct mapping {
	struct file *file;
	const struct elf64_phdr *segments;
	unsigned int count;
	unsigned long address, length;
	u64 offset;
};

/* Held for reading from before a mapping exists until it is patched. */
static DECLARE_RWSEM(table_lock);
static void *table;
static size_t table_bytes;

/* Guards the probe, and the table's generation. */
static DEFINE_MUTEX(update_lock);
static bool is_ready;
static u64 table_generation;

static const struct rekindle_relocation *relocations_of(const struct rekindle_preload *patch)
{
	return (const void *)(patch + 1);
}

static const struct rekindle_jump *jumps_of(const struct rekindle_preload *patch)
{
	return (const void *)(relocations_of(patch) + le32_to_cpu(patch->relocations));
}

static const u8 *image_of(const struct rekindle_preload *patch)
{
	return (const void *)(jumps_of(patch) + le32_to_cpu(patch->jumps));
}

static const struct rekindle_preload *next(const struct rekindle_preload *patch)
{
	return (const void *)(image_of(patch) + le32_to_cpu(patch->image_bytes));
}

static bool peek(unsigned long address, void *bytes, int size)
{
	return access_process_vm(current, address, bytes, size, FOLL_FORCE) == size;
}

static bool poke(unsigned long address, void *bytes, int size)
{
	return access_process_vm(current, address, bytes, size, FOLL_FORCE | FOLL_WRITE) == size;
}

static bool has_build_id(const struct mapping *map, const struct rekindle_preload *patch)
{
	const u32 size = le32_to_cpu(patch->build_id_bytes);
	const u32 head[] = { 4, size, 3 /* NT_GNU_BUILD_ID */, 0x554e47 /* "GNU" */ };
	u8 notes[MAX_NOTE_BYTES];
	ssize_t at, found;
	unsigned int i;

	for (i = 0; i < map->count; i++) {
		loff_t offset = map->segments[i].p_offset;

		if (map->segments[i].p_type != PT_NOTE || offset < 0)
			continue;
		found = kernel_read(map->file, notes,
				    min_t(u64, map->segments[i].p_filesz, sizeof(notes)), &offset);
		for (at = 0; at + (ssize_t)(sizeof(head) + size) <= found; at += 4)
			if (!memcmp(notes + at, head, sizeof(head)) &&
			    !memcmp(notes + at + sizeof(head), patch->build_id, size))
				return true;
	}
	return false;
}

/* False unless the mapping holds the linked address. @start is the file's lowest. */
static bool locate(const struct mapping *map, u64 linked, unsigned long *bias,
		   unsigned long *start)
{
	const struct elf64_phdr *segment;
	u64 into, lowest = U64_MAX;

	for (segment = map->segments; segment < map->segments + map->count; segment++) {
		if (segment->p_type != PT_LOAD)
			continue;
		lowest = min(lowest, segment->p_vaddr);
		into = linked - segment->p_vaddr + segment->p_offset - map->offset;
		if (linked - segment->p_vaddr < segment->p_filesz && into < map->length) {
			*bias = map->address + into - linked;
			*start = (*bias + lowest) & PAGE_MASK;
			return true;
		}
	}
	return false;
}

static bool starts_as_expected(const struct mapping *map, const struct rekindle_preload *patch,
			       unsigned long bias)
{
	const struct rekindle_jump *jump = jumps_of(patch);
	u8 found[REKINDLE_JUMP_BYTES];
	u32 i;

	for (i = 0; i < le32_to_cpu(patch->jumps); i++, jump++) {
		unsigned long address = bias + le64_to_cpu(jump->from);

		if (address - map->address >= map->length ||
		    !peek(address, found, sizeof(found)) ||
		    memcmp(found, jump->expected, sizeof(found)))
			return false;
	}
	return true;
}

static bool map_anonymous(unsigned long address, unsigned long size, unsigned long access)
{
	return vm_mmap(NULL, address, size, PROT_READ | access,
		       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, 0) == address;
}

/* Left from an earlier dlopen() of the library at the same place. */
static bool is_own_area(const struct rekindle_preload *patch, unsigned long area,
			unsigned long bias)
{
	u8 label[REKINDLE_LABEL_BYTES];

	return peek(area, label, sizeof(label)) &&
	       !memcmp(label, image_of(patch), sizeof(label) - sizeof(bias)) &&
	       !memcmp(label + sizeof(label) - sizeof(bias), &bias, sizeof(bias));
}

/* In the nearest gap below @end, since a heap may grow above the file. Zero if there is none. */
static unsigned long make_area(const struct rekindle_preload *patch, unsigned long end,
			       unsigned long bias)
{
	const unsigned long code = le32_to_cpu(patch->code_bytes);
	const unsigned long size = le32_to_cpu(patch->area_bytes);
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	unsigned int places;

	for (places = 0; places < MAX_PLACES && end > size; places++) {
		unsigned long area = end - size;
		bool may_be_own = false;

		mmap_read_lock(mm);
		vma = find_vma_intersection(mm, area, end);
		if (vma) {
			end = vma->vm_start;
			may_be_own = !vma->vm_file && (vma->vm_flags & VM_EXEC);
		}
		mmap_read_unlock(mm);

		if (may_be_own && is_own_area(patch, end, bias))
			return end;
		/* Another thread may take the gap first. */
		if (vma || !map_anonymous(area + code, size - code, PROT_WRITE))
			continue;
		if (map_anonymous(area, code, PROT_EXEC))
			return area;
		vm_munmap(area + code, size - code);
	}
	return 0;
}

static bool relocate(const struct rekindle_preload *patch, u8 *image, unsigned long area,
		     unsigned long bias)
{
	const struct rekindle_relocation *field = relocations_of(patch);
	u32 i;

	for (i = 0; i < le32_to_cpu(patch->relocations); i++, field++) {
		s64 value = le64_to_cpu(field->value) + field->per_bias * bias +
			    field->per_area * area;

		if (field->bytes < sizeof(value) && value != (s32)value)
			return false;
		memcpy(image + le32_to_cpu(field->at), &value, field->bytes);
	}
	return true;
}

static void write_jumps(const struct rekindle_preload *patch, unsigned long area,
			unsigned long bias)
{
	const struct rekindle_jump *jump = jumps_of(patch);
	struct { u8 opcode; s32 distance; } __packed code = { JUMP_OPCODE };
	u32 i;

	for (i = 0; i < le32_to_cpu(patch->jumps); i++, jump++) {
		unsigned long from = bias + le64_to_cpu(jump->from);

		code.distance = area + le32_to_cpu(jump->to) - from - sizeof(code);
		poke(from, &code, sizeof(code));
	}
}

static void apply(const struct mapping *map, const struct rekindle_preload *patch)
{
	const u32 size = le32_to_cpu(patch->image_bytes);
	unsigned long area, bias, start;
	u8 *image;

	if (!locate(map, le64_to_cpu(jumps_of(patch)->from), &bias, &start) ||
	    !has_build_id(map, patch) || !starts_as_expected(map, patch, bias))
		return;
	area = make_area(patch, start, bias);
	if (!area || map->address + map->length - area > S32_MAX)
		return;
	image = kvmalloc(size, GFP_KERNEL);
	if (!image)
		return;
	memcpy(image, image_of(patch), size);
	if (relocate(patch, image, area, bias) && poke(area, image, size))
		write_jumps(patch, area, bias);
	kvfree(image);
}

static void apply_all(struct mapping *map)
{
	struct elf_head *head = kmalloc(sizeof(*head), GFP_KERNEL);
	const struct rekindle_preload *patch;
	loff_t size = 0;

	if (!head)
		return;
	if (kernel_read(map->file, head, sizeof(*head), &size) < (ssize_t)sizeof(head->header) ||
	    memcmp(head, ELFMAG, SELFMAG) || head->header.e_ident[EI_CLASS] != ELFCLASS64 ||
	    head->header.e_phoff > size)
		goto out;
	map->segments = (void *)head + head->header.e_phoff;
	map->count = min_t(u64, head->header.e_phnum,
			   (size - head->header.e_phoff) / sizeof(*map->segments));
	for (patch = table; (const void *)patch < table + table_bytes; patch = next(patch))
		apply(map, patch);
out:
	kfree(head);
}

/* Runs in place of vm_mmap_pgoff(). */
static unsigned long mmap_and_patch(struct file *file, unsigned long hint, unsigned long length,
				    unsigned long access, unsigned long flags, unsigned long page)
{
	struct mapping map = { .file = file, .length = length, .offset = (u64)page << PAGE_SHIFT };

	down_read(&table_lock);
	map.address = vm_mmap(file, hint, length, access, flags | MAP_IS_OURS, map.offset);
	if (!IS_ERR_VALUE(map.address))
		apply_all(&map);
	up_read(&table_lock);
	return map.address;
}

/* A probe's handler may not sleep, so it only sends the call elsewhere. */
static int before_mmap(struct kprobe *probe, struct pt_regs *regs)
{
	const struct file *file = (void *)regs->di;

	if (regs->r8 & MAP_IS_OURS) {
		regs->r8 &= ~MAP_IS_OURS;
		return 0;
	}
	if (!file || !(regs->cx & PROT_EXEC) || (regs->r8 & MAP_TYPE) != MAP_PRIVATE ||
	    !S_ISREG(file_inode(file)->i_mode) || !(file->f_mode & FMODE_CAN_READ))
		return 0;
	instruction_pointer_set(regs, (unsigned long)mmap_and_patch);
	return 1;
}

/* Without it, Linux may optimize the probe, and then ignores a new instruction pointer. */
static void after_mmap(struct kprobe *probe, struct pt_regs *regs, unsigned long flags)
{
}

/* Both mmap() and the ELF loader come through here. It is on only while there are patches. */
static struct kprobe mmap_probe = {
	.symbol_name = "vm_mmap_pgoff",
	.pre_handler = before_mmap,
	.post_handler = after_mmap,
	.flags = KPROBE_FLAG_DISABLED,
};

/* Returns the table's size, or an error. -ESTALE if it has changed meanwhile. */
static ssize_t fetch(void **fetched, u64 *generation)
{
	struct rekindle_call call = { .operation = REKINDLE_GET_PRELOADS };
	__le64 total;
	size_t size;
	int ret;

	call.out = &total;
	call.out_length = sizeof(total);
	ret = rekindle_call(&call);
	if (ret != sizeof(total) || le64_to_cpu(total) > MAX_TABLE_BYTES)
		return ret < 0 ? ret : -EPROTO;
	*generation = call.generation;
	*fetched = kvmalloc(le64_to_cpu(total), GFP_KERNEL);
	if (!*fetched)
		return -ENOMEM;

	for (size = 0; size < le64_to_cpu(total); size += ret) {
		call.offset = sizeof(total) + size;
		call.out = *fetched + size;
		call.out_length = min_t(size_t, le64_to_cpu(total) - size, REKINDLE_DATA_BYTES);
		ret = rekindle_call(&call);
		if (ret <= 0 || call.generation != *generation) {
			kvfree(*fetched);
			return ret < 0 ? ret : -ESTALE;
		}
	}
	return size;
}

static int update(void)
{
	u64 generation;
	void *fetched;
	ssize_t size;
	int ret = 0;

	do {
		size = fetch(&fetched, &generation);
	} while (size == -ESTALE);
	if (size < 0)
		return size;

	down_write(&table_lock);
	swap(table, fetched);
	table_bytes = size;
	up_write(&table_lock);
	kvfree(fetched);
	if (size)
		ret = enable_kprobe(&mmap_probe);
	else
		disable_kprobe(&mmap_probe);
	if (!ret)
		table_generation = generation;
	return ret;
}

int rekindle_update_preloads(void)
{
	struct rekindle_status status;
	int ret = 0;

	mutex_lock(&update_lock);
	if (is_ready && !rekindle_get_status(&status) &&
	    le64_to_cpu(status.preloads_generation) != table_generation)
		ret = update();
	mutex_unlock(&update_lock);
	return ret;
}

/* The probe is never removed: a module that takes patches is never unloaded. */
int rekindle_start_preloading(void)
{
	int ret;

	mutex_lock(&update_lock);
	ret = register_kprobe(&mmap_probe);
	if (!ret)
		ret = update();
	is_ready = !ret;
	mutex_unlock(&update_lock);
	return ret;
}

#else

int rekindle_update_preloads(void)
{
	return 0;
}

int rekindle_start_preloading(void)
{
	return -EOPNOTSUPP;
}

#endif
