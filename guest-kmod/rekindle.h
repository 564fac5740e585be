/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface between a guest and the Rekindle monitor.
 *
 * The ACPI device has one register. The guest writes to it, as 64 bits, the
 * physical address of a page that holds a struct rekindle_request, and the
 * answer is in that page when the write returns. An ACPI notification says
 * that the status may have changed. Structures grow at their ends only.
 */
#ifndef REKINDLE_H
#define REKINDLE_H

#include <linux/types.h>

#define REKINDLE_ACPI_ID	"RKND0001"
#define REKINDLE_MAGIC		0x444e4b52	/* "RKND" */
#define REKINDLE_VERSION	1
#define REKINDLE_DATA_BYTES	4064

enum rekindle_operation {
	/* Answers with a struct rekindle_status. */
	REKINDLE_GET_STATUS = 1,
	/* Takes a struct rekindle_range, which is healed before the rest. */
	REKINDLE_HEAL_FIRST = 2,
	/* Takes a struct rekindle_offer. One with no pages withdraws it. */
	REKINDLE_OFFER = 3,
	/* Answers with the agent's orders from @offset on, and @generation. */
	REKINDLE_GET_ORDERS = 4,
	/* Takes one report of the agent's. */
	REKINDLE_REPORT = 5,
	/*
	 * As GET_ORDERS, for the service patches that new processes get: their
	 * size in 64 bits, then a struct rekindle_preload for each.
	 */
	REKINDLE_GET_PRELOADS = 6,
};

enum rekindle_result {
	REKINDLE_OK = 0,
	REKINDLE_UNKNOWN = 1,	/* version or operation */
	REKINDLE_INVALID = 2,
	REKINDLE_OFF = 3,	/* no patching, or no verified drive */
	REKINDLE_BUSY = 4,
};

struct rekindle_request {
	__le32 magic;
	__le16 version;
	__le16 operation;
	__le32 result;
	__le32 length;		/* of @data, both ways */
	__le64 offset;
	__le64 generation;
	__u8 data[REKINDLE_DATA_BYTES];
};

#define REKINDLE_HAS_DRIVE	0x1
#define REKINDLE_PATCHING	0x2
/* Kernel patches that were set for boot are still to be applied. */
#define REKINDLE_PATCHES_DUE	0x4

enum rekindle_healing {
	REKINDLE_HEALING_OFF,
	REKINDLE_HEALING_DELAYED,
	REKINDLE_HEALING_STANDBY,
	REKINDLE_HEALING_CHECKING,
	REKINDLE_HEALING_HEALING,
	REKINDLE_HEALING_WHOLE,
	REKINDLE_HEALING_FAILED,
};

/* Of the root drive if that is verified, or else of the first that is. */
struct rekindle_status {
	__le32 flags;
	__le32 healing;
	__le64 version;
	__le64 staged_version;	/* 0 for none */
	__le64 total_blocks;
	__le64 checked_blocks;
	__le64 wrong_blocks;
	__le64 repaired_blocks;
	__le64 orders_generation;
	__u8 root_hash[32];
	char name[256];		/* padded with zeros */
	__le64 preloads_generation;
};

/* In bytes. */
struct rekindle_range {
	__le64 offset;
	__le64 length;
};

/* Memory for kernel patches. Addresses are virtual unless they say otherwise. */
struct rekindle_offer {
	__le64 init_task;	/* these two locate the kernel's image */
	__le64 init_task_physical;
	__le64 return_thunk;	/* code that returns as this kernel wants it */
	__le64 text;
	__le64 data;
	__le32 text_pages;
	__le32 data_pages;
	__le64 physical[];	/* of each page of text, then of data */
};

#define REKINDLE_JUMP_BYTES	5
/* An area starts with a label, whose last 8 bytes are the bias. */
#define REKINDLE_LABEL_BYTES	57

/*
 * A service patch. It gets an area in the process, of code and then data. The
 * bias is how far the patched file is from the addresses that it was linked
 * for. The relocations follow, then the jumps, then the area's first bytes.
 */
struct rekindle_preload {
	__le32 code_bytes;	/* these two are whole pages */
	__le32 area_bytes;
	__le32 image_bytes;	/* a multiple of 8 */
	__le32 relocations;
	__le32 jumps;		/* at least one */
	__le32 build_id_bytes;
	__u8 build_id[64];
};

/* A field that is to hold value + per_bias * bias + per_area * the area's address. */
struct rekindle_relocation {
	__le64 value;
	__le32 at;		/* in the area */
	__u8 bytes;		/* 4 or 8 */
	__s8 per_bias;
	__s8 per_area;
	__u8 unused;
};

struct rekindle_jump {
	__le64 from;		/* as linked */
	__le32 to;		/* in the area */
	__u8 expected[REKINDLE_JUMP_BYTES];
	__u8 unused[7];
};

#endif
