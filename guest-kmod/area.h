/* SPDX-License-Identifier: GPL-2.0 */
/* How much memory is set aside for kernel patches. */
#ifndef REKINDLE_AREA_H
#define REKINDLE_AREA_H

#define REKINDLE_TEXT_PAGES	64
#define REKINDLE_DATA_PAGES	16

#endif
