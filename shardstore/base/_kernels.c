/* Reading and gathering over plain buffers, without the interpreter lock. _kernels.pyi describes each function.
 *
 * Nothing here trusts its arguments: a plan comes from a store's index, and chunks come from its files.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <blosc.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

typedef int64_t i64;
typedef uint8_t u8;

/* CRC32C, by the processor's instruction where it has one. */

static uint32_t crc_table[256];

static uint32_t crc_by_table(uint32_t crc, const u8 *data, size_t size) {
    while (size--) crc = crc_table[(crc ^ *data++) & 255] ^ (crc >> 8);
    return crc;
}

static uint32_t (*crc_extend)(uint32_t, const u8 *, size_t) = crc_by_table;

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) ((uint32_t)_mm_crc32_u64(crc, word))
#define HAS_CRC() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __crc32cd(crc, word)
#define HAS_CRC() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

#ifdef CRC_WORD
/* The instruction takes three cycles, and a new one can start in each. So three lanes are summed side by side. */
#define LANE 1024
static uint32_t past_lane[4][256]; /* a sum after LANE more zeros, by each of its bytes */

static uint32_t skip_lane(uint32_t crc) {
    return past_lane[0][crc & 255] ^ past_lane[1][crc >> 8 & 255] ^ past_lane[2][crc >> 16 & 255] ^ past_lane[3][crc >> 24];
}

static inline uint64_t word_at(const u8 *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return word;
}

CRC_TARGET static uint32_t crc_by_instruction(uint32_t crc, const u8 *data, size_t size) {
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) {
        uint32_t second = 0, third = 0;
        for (size_t at = 0; at < LANE; at += 8) {
            crc = CRC_WORD(crc, word_at(data + at));
            second = CRC_WORD(second, word_at(data + LANE + at));
            third = CRC_WORD(third, word_at(data + 2 * LANE + at));
        }
        crc = skip_lane(skip_lane(crc) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, word_at(data));
    return crc_by_table(crc, data, size);
}
#endif

static void prepare_crc(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
#ifdef CRC_WORD
    static const u8 zeros[LANE];
    if (!HAS_CRC()) return;
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++)
            past_lane[place][byte] = crc_by_instruction(byte << 8 * place, zeros, LANE);
    crc_extend = crc_by_instruction;
#endif
}

static uint32_t crc32c(const u8 *data, size_t size) { return ~crc_extend(~0u, data, size); }

static uint32_t little_word(const u8 *at) { return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24; }

static int within(i64 start, i64 count, i64 size) {
    return start >= 0 && count >= 0 && start <= size && count <= size - start;
}

/* Threads last for one call, so a fork or an exit finds none that has to be stopped. */

#define MAX_THREADS 64
#define STACK_BYTES (1 << 20) /* glibc keeps only 40 MiB of stacks, and unmapping one interrupts every core */

typedef struct { void (*work)(void *task, int seat); void *task; int number, count; } Seat;

/* Each thread starts two more, since starting them all in turn would take longer than a small task. */
static void *sit(void *argument) {
    Seat *seat = argument, below[2];
    pthread_t threads[2];
    pthread_attr_t small;
    sigset_t all, before;
    int started = 0;
    if (2 * seat->number + 1 < seat->count && !pthread_attr_init(&small)) {
        pthread_attr_setstacksize(&small, STACK_BYTES);
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before); /* Ctrl-C must reach a thread of Python's */
        for (int number; started < 2 && (number = 2 * seat->number + 1 + started) < seat->count; started++) {
            below[started] = (Seat){seat->work, seat->task, number, seat->count};
            if (pthread_create(&threads[started], &small, sit, &below[started])) break;
        }
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&small);
    }
    seat->work(seat->task, seat->number);
    while (started) pthread_join(threads[--started], NULL);
    return NULL;
}

/* Run `work` here and on further threads, as far as the system allows them. */
static void share(void (*work)(void *, int), void *task, i64 threads) {
    sit(&(Seat){work, task, 0, threads < MAX_THREADS ? threads : MAX_THREADS});
}

/* The buffers of one call. Holding them keeps their memory in place while the lock is let go. */

typedef struct { u8 *at; i64 size; } Bytes;
typedef struct { const i64 *at; i64 count; } Numbers;
typedef struct { Py_buffer *views; i64 count; } Held;

static int make_room(Held *held, i64 count) {
    *held = (Held){PyMem_Calloc(count + 1, sizeof(Py_buffer)), 0};
    return held->views || PyErr_NoMemory();
}

static int hold(Held *held, PyObject *object, int flags, Bytes *bytes) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(object, view, flags)) return 0;
    *bytes = (Bytes){view->buf, view->len};
    return ++held->count;
}

static int check(int condition) {
    if (!condition) PyErr_SetString(PyExc_ValueError, "a kernel's arguments do not fit their buffers");
    return condition;
}

static int hold_numbers(Held *held, PyObject *object, Numbers *numbers) {
    Bytes bytes;
    if (!hold(held, object, PyBUF_SIMPLE, &bytes)) return 0;
    *numbers = (Numbers){(i64 *)bytes.at, bytes.size / 8};
    return check(!bytes.size || (held->views[held->count - 1].itemsize == 8 && (uintptr_t)bytes.at % 8 == 0));
}

static void release(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    PyMem_Free(held->views);
}

static PyObject *finish(Held *held) {
    release(held);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* For less than this, winning the lock back would take longer than the work. */
static PyThreadState *unlock_for(i64 bytes) { return bytes >= 64 << 10 ? PyEval_SaveThread() : NULL; }

static void lock_again(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

/* Running a plan. read/plan.py describes its rows. */

#define READ_AT_ONCE (256 << 10) /* of adjacent chunks: they are still in the cache when they are decoded */

#define MAX_AXES 64

typedef struct { i64 length, in_chunk, in_target; } Axis;
typedef struct { i64 offset, length, crc, skip, decoded, file, begin, count, target, at; Axis axes[]; } Row;

typedef struct {
    const char *path; /* or else `fetched` has its bytes from `start` on */
    Bytes fetched;
    long long start, size;
    int is_deflated;
} File;

typedef struct {
    const u8 *rows;
    File *files;
    Bytes *targets, done, room, stop;
    i64 count, axes, file_count, target_count;
    long long stored_bytes, decoded_bytes; /* of each thread's part of `room` */
    _Atomic i64 next, bytes_read;
} Load;

typedef struct {
    u8 *stored, *decoded;
    i64 file;
    int descriptor;
    z_stream stream;
} Reader;

static int decode_blosc(const Row *row, const u8 *stored, u8 *out) {
    size_t frame = row->length - 4, size;
    if (row->length < BLOSC_MIN_HEADER_LENGTH + 4) return 0;
    if (crc32c(stored, frame) != row->crc || little_word(stored + frame) != row->crc) return 0;
    if (blosc_cbuffer_validate(stored, frame, &size) || size != (size_t)row->decoded) return 0;
    return blosc_decompress_ctx(stored, out, size, 1) == row->decoded;
}

static int decode_deflate(const Row *row, const u8 *stored, u8 *out, z_stream *stream) {
    if (!within(row->skip, 0, row->length) || crc32c(stored, row->length) != row->crc) return 0;
    if ((stream->state ? inflateReset(stream) : inflateInit2(stream, -15)) != Z_OK) return 0;
    stream->next_in = (u8 *)stored + row->skip, stream->avail_in = row->length - row->skip;
    stream->next_out = out, stream->avail_out = row->decoded;
    int status = inflate(stream, Z_SYNC_FLUSH);
    return (status == Z_OK || status == Z_STREAM_END) && !stream->avail_out;
}

static const Row *row_at(const Load *load, i64 number) {
    return (const Row *)(load->rows + number * (sizeof(Row) + load->axes * sizeof(Axis)));
}

/* Extend the bytes that a box spans by a further axis, along which its parts must not overlap. */
static int repeat(i64 *span, i64 length, i64 step) {
    i64 more;
    return length == 1 || (length > 1 && step >= *span && !__builtin_mul_overflow(length - 1, step, &more) &&
                           !__builtin_add_overflow(*span, more, span));
}

static int is_sound(const Load *load, const Row *row) {
    i64 in_chunk = row->count, in_target = row->count;
    for (const Axis *axis = row->axes + load->axes; axis-- > row->axes;)
        if (row->count < 1 || !repeat(&in_chunk, axis->length, axis->in_chunk) || !repeat(&in_target, axis->length, axis->in_target))
            return 0;
    return within(row->file, 1, load->file_count) && within(row->target, 1, load->target_count) &&
           within(row->offset, row->length, load->files[row->file].size) && row->length <= INT32_MAX &&
           within(0, row->decoded, INT32_MAX) && within(row->begin, in_chunk, row->decoded) &&
           within(row->at, in_target, load->targets[row->target].size);
}

/* Copy `size` bytes as pieces of a constant size, which need no call. The last may overlap the one before. */
#define COPY_ROWS(piece)                                                                   \
    for (i64 number = 0; number < length; number++) {                                      \
        u8 *out = to + number * in_target;                                                 \
        const u8 *in = from + number * in_chunk;                                           \
        for (i64 at = 0; at < size - (piece); at += (piece)) {                             \
            __builtin_prefetch((void *)((uintptr_t)out + at + ahead), 1);                  \
            memcpy(out + at, in + at, piece);                                              \
        }                                                                                  \
        __builtin_prefetch((void *)((uintptr_t)out + size - 1 + ahead), 1);                \
        memcpy(out + size - (piece), in + size - (piece), piece);                          \
    }

/* The processor foresees no writes that are so scattered, so the next plane, `ahead` of this one, is asked for. */
static void copy_box(u8 *to, const u8 *from, i64 size, const Axis *axes, i64 count, i64 ahead) {
    i64 length = axes->length, in_chunk = axes->in_chunk, in_target = axes->in_target;
    if (count > 1)
        for (i64 number = 0; number < length; number++)
            copy_box(to + number * in_target, from + number * in_chunk, size, axes + 1, count - 1, number + 1 < length ? in_target : 0);
    else if (size >= 64) COPY_ROWS(64)
    else if (size >= 16) COPY_ROWS(16)
    else if (size >= 4) COPY_ROWS(4)
    else COPY_ROWS(1)
}

/* Return the row after those that one read serves, and set where that read stops. */
static i64 end_of_request(const Load *load, i64 first, i64 *stop) {
    const Row *head = row_at(load, first);
    i64 last = first + 1;
    if (!is_sound(load, head)) return last;
    i64 room = load->stored_bytes < READ_AT_ONCE ? load->stored_bytes : READ_AT_ONCE, decoded = head->decoded;
    for (*stop = head->offset + head->length; last < load->count; last++) {
        const Row *row = row_at(load, last);
        if (row->file != head->file || !is_sound(load, row) || row->offset < head->offset || row->offset > *stop) break;
        if (row->offset + row->length > *stop) {
            if (row->offset + row->length - head->offset > room || decoded > 4 * READ_AT_ONCE) break;
            *stop = row->offset + row->length, decoded += row->decoded;
        }
    }
    return last;
}

static const u8 *fetch(Load *load, Reader *reader, i64 number, i64 start, i64 size) {
    const File *file = &load->files[number];
    if (!file->path) return within(start - file->start, size, file->fetched.size) ? file->fetched.at + (start - file->start) : NULL;
    if (reader->file != number) {
        struct stat facts;
        if (reader->descriptor >= 0) close(reader->descriptor);
        reader->descriptor = open(file->path, O_RDONLY | O_CLOEXEC), reader->file = -1;
        if (reader->descriptor < 0 || fstat(reader->descriptor, &facts) || facts.st_size != file->size) return NULL;
        reader->file = number;
    }
    if (size > load->stored_bytes) return NULL;
    for (i64 done = 0; done < size;) {
        ssize_t count = pread(reader->descriptor, reader->stored + done, size - done, start + done);
        if (count > 0) done += count;
        else if (!count || errno != EINTR) return NULL;
    }
    load->bytes_read += size;
    return reader->stored;
}

static void run_request(Load *load, Reader *reader, i64 first, i64 last, i64 stop) {
    const Row *head = row_at(load, first), *at_hand = NULL; /* whose chunk is in `decoded` */
    const u8 *stored = is_sound(load, head) ? fetch(load, reader, head->file, head->offset, stop - head->offset) : NULL;
    for (i64 number = first; stored && number < last; number++) {
        const Row *row = row_at(load, number);
        const u8 *chunk = stored + (row->offset - head->offset);
        u8 *place = load->targets[row->target].at + row->at;
        int is_whole = row->count == row->decoded;
        if (!is_whole && row->decoded > load->decoded_bytes) return;
        if (is_whole || !at_hand || memcmp(at_hand, row, offsetof(Row, file))) {
            u8 *out = is_whole ? place : reader->decoded;
            int is_deflated = load->files[row->file].is_deflated;
            if (!(is_deflated ? decode_deflate(row, chunk, out, &reader->stream) : decode_blosc(row, chunk, out))) return;
            if (!is_whole) at_hand = row;
        }
        if (!is_whole && load->axes) copy_box(place, reader->decoded + row->begin, row->count, row->axes, load->axes, 0);
        else if (!is_whole) memcpy(place, reader->decoded + row->begin, row->count);
        load->done.at[number] = 1;
    }
}

static void run_load(void *task, int seat) {
    Load *load = task;
    u8 *room = load->room.at + seat * (load->stored_bytes + load->decoded_bytes);
    Reader reader = {.stored = room, .decoded = room + load->stored_bytes, .file = -1, .descriptor = -1};
    for (i64 first; (first = load->next) < load->count && !*(volatile u8 *)load->stop.at;) {
        i64 stop = 0, last = end_of_request(load, first, &stop);
        if (atomic_compare_exchange_strong(&load->next, &first, last)) run_request(load, &reader, first, last, stop);
    }
    if (reader.descriptor >= 0) close(reader.descriptor);
    if (reader.stream.state) inflateEnd(&reader.stream);
}

static int hold_file(Held *held, PyObject *facts, File *file) {
    PyObject *source;
    if (!check(PyTuple_Check(facts))) return 0;
    if (!PyArg_ParseTuple(facts, "OLLp", &source, &file->start, &file->size, &file->is_deflated)) return 0;
    if (PyBytes_Check(source)) return !!(file->path = PyBytes_AsString(source));
    return check(file->start >= 0) && hold(held, source, PyBUF_SIMPLE, &file->fetched);
}

/* The width of the table says how many axes its rows have. */
static int find_rows(Load *load, Numbers cells) {
    load->rows = (const u8 *)cells.at, load->count = load->done.size;
    load->axes = load->count ? (8 * cells.count / load->count - (i64)sizeof(Row)) / (i64)sizeof(Axis) : 0;
    return within(0, load->axes, MAX_AXES) && 8 * cells.count == load->count * (i64)(sizeof(Row) + load->axes * sizeof(Axis));
}

static PyObject *read_rows(PyObject *module, PyObject *arguments) {
    PyObject *rows, *files, *targets, *done, *room, *stop;
    Load load = {0};
    Numbers cells;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OO!O!OOLLO", &rows, &PyTuple_Type, &files, &PyTuple_Type, &targets, &done, &room,
                          &load.stored_bytes, &load.decoded_bytes, &stop))
        return NULL;
    load.file_count = PyTuple_Size(files), load.target_count = PyTuple_Size(targets);
    if (!make_room(&held, 4 + load.file_count + load.target_count)) return NULL;
    load.files = PyMem_Calloc(load.file_count + 1, sizeof(File));
    load.targets = PyMem_Calloc(load.target_count + 1, sizeof(Bytes));
    int ok = ((load.files && load.targets) || PyErr_NoMemory()) && hold_numbers(&held, rows, &cells) &&
             hold(&held, done, PyBUF_WRITABLE, &load.done) && hold(&held, room, PyBUF_WRITABLE, &load.room) &&
             hold(&held, stop, PyBUF_SIMPLE, &load.stop) &&
             check(find_rows(&load, cells) && load.stop.size && load.stored_bytes > 0 &&
                   within(load.stored_bytes, load.decoded_bytes, load.room.size));
    for (i64 number = 0; ok && number < load.file_count; number++)
        ok = hold_file(&held, PyTuple_GetItem(files, number), &load.files[number]);
    for (i64 number = 0; ok && number < load.target_count; number++)
        ok = hold(&held, PyTuple_GetItem(targets, number), PyBUF_WRITABLE, &load.targets[number]);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        share(run_load, &load, load.room.size / (load.stored_bytes + load.decoded_bytes));
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(load.files), PyMem_Free(load.targets);
    release(&held);
    return ok ? PyLong_FromLongLong(load.bytes_read) : NULL;
}

/* Making a plan's rows. A table has these numbers for each chunk, one kind after another. */

enum { OFFSET, LENGTH, CRC, SKIP, DECODED, START, SIZE, FACTS };

/* Count the rows of one range, and write them unless `rows` is NULL. Return -1 if the table leaves a gap in it. */
static i64 plan_range(Numbers table, i64 file, const i64 *range, i64 ranges, Row *rows) {
    i64 chunks = table.count / FACTS, chunk = 0, made = 0, start = range[0], length = range[ranges], place = range[3 * ranges];
    const i64 *starts = table.at + START * chunks, *sizes = table.at + SIZE * chunks;
    if (!within(start, length, INT64_MAX) || !length || !within(place, length, INT64_MAX)) return -1;
    for (i64 high = chunks; high - chunk > 1;) {
        i64 middle = chunk + (high - chunk) / 2;
        if (starts[middle] <= start) chunk = middle;
        else high = middle;
    }
    for (i64 done = 0; done < length; chunk++, made++) {
        if (chunk >= chunks || !within(starts[chunk], 0, start + done)) return -1;
        i64 begin = start + done - starts[chunk];
        if (begin >= sizes[chunk] || (done && begin)) return -1;
        i64 count = sizes[chunk] - begin < length - done ? sizes[chunk] - begin : length - done;
        const i64 *own = table.at + chunk;
        if (rows)
            rows[made] = (Row){own[OFFSET * chunks], own[LENGTH * chunks], own[CRC * chunks], own[SKIP * chunks],
                               own[DECODED * chunks], file, begin, count, range[2 * ranges], place + done};
        done += count;
    }
    return made;
}

static i64 plan_ranges(Numbers ranges, Numbers cuts, const Numbers *tables, Numbers files, Row *rows) {
    i64 made = 0, count = ranges.count / 4;
    for (i64 array = 0; array < files.count; array++) {
        if (!within(cuts.at[array], 0, cuts.at[array + 1]) || cuts.at[array + 1] > count) return -1;
        for (i64 range = cuts.at[array]; range < cuts.at[array + 1]; range++) {
            i64 more = plan_range(tables[array], files.at[array], ranges.at + range, count, rows ? rows + made : NULL);
            if (more < 0) return -1;
            made += more;
        }
    }
    return made;
}

static PyObject *plan_rows(PyObject *module, PyObject *arguments) {
    PyObject *objects[3], *listed, *rows = NULL;
    Numbers ranges, cuts, files;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOO!O", objects, objects + 1, &PyTuple_Type, &listed, objects + 2)) return NULL;
    i64 count = PyTuple_Size(listed);
    if (!make_room(&held, 3 + count)) return NULL;
    Numbers *tables = PyMem_Calloc(count + 1, sizeof(Numbers));
    int ok = (tables || PyErr_NoMemory()) && hold_numbers(&held, objects[0], &ranges) && hold_numbers(&held, objects[1], &cuts) &&
             hold_numbers(&held, objects[2], &files) && check(files.count == count && cuts.count == count + 1);
    for (i64 number = 0; ok && number < count; number++) ok = hold_numbers(&held, PyTuple_GetItem(listed, number), &tables[number]);
    if (ok) { /* with the lock held, so both passes see the same numbers */
        i64 made = plan_ranges(ranges, cuts, tables, files, NULL);
        rows = made < 0 ? Py_NewRef(Py_None) : PyByteArray_FromStringAndSize(NULL, made * sizeof(Row));
        if (rows && made > 0) plan_ranges(ranges, cuts, tables, files, (Row *)PyByteArray_AsString(rows));
    }
    PyMem_Free(tables);
    release(&held);
    return rows;
}

/* Gathering. columns/gather.py describes it. */

#define LOOK_AHEAD 64
#define SHARE_BYTES (128 << 10) /* that a thread fills at a time */
#define LONG_RUN 256            /* bytes */
#define NEXT_BYTES (16 << 10)   /* of a run, after which the processor asks for the rest by itself */
#define STREAMED_FROM (8 << 20) /* bytes of one call, which have left the cache by the time that they are used */

#if defined(__x86_64__)
#define STREAM(to, from) _mm_stream_si128((__m128i *)(to), _mm_loadu_si128((const __m128i *)(from)))
#define END_STREAM() _mm_sfence()
#else
#define STREAM(to, from) memcpy(to, from, 16)
#define END_STREAM()
#endif

/* Copy a long run past the cache, which spares reading what is overwritten, and meanwhile ask for the next run. */
static void stream_run(u8 *to, const u8 *from, i64 size, uintptr_t next, i64 next_size) {
    i64 at = -(uintptr_t)to % 64;
    memcpy(to, from, at);
    for (; at + 64 <= size; at += 64) {
        if (at < next_size) __builtin_prefetch((void *)(next + at));
        for (int part = 0; part < 64; part += 16) STREAM(to + at + part, from + at + part);
    }
    memcpy(to + at, from + at, size - at);
}

/* A copy of `width` bytes as two of `piece`, which may overlap. A constant size needs no call. */
#define TAKE_BY(piece)                                                                                  \
    for (i64 number = 0; number < count; number++, out += width) {                                      \
        if ((uint64_t)rows[number] >= height) return 0;                                                 \
        const u8 *from = source.at + rows[number] * width;                                              \
        if (number < foreseen) {                                                                        \
            uintptr_t later = (uintptr_t)source.at + (uintptr_t)rows[number + LOOK_AHEAD] * width;      \
            __builtin_prefetch((void *)later), __builtin_prefetch((void *)(later + (width < 64 ? width : 64) - 1)); \
        }                                                                                               \
        memcpy(out, from, piece);                                                                       \
        if (width > (piece)) memcpy(out + width - (piece), from + width - (piece), piece);              \
    }

/* Copy `count` of the `known` rows. */
static int take(Bytes source, i64 width, const i64 *rows, i64 count, i64 known, u8 *out) {
    uint64_t height = source.size / width;
    i64 foreseen = source.size > 1 << 20 ? known - LOOK_AHEAD : 0; /* a smaller source is in the cache */
    if (width > 64) TAKE_BY(width)
    else if (width > 32) TAKE_BY(32)
    else if (width >= 16) TAKE_BY(16)
    else if (width >= 8) TAKE_BY(8)
    else if (width >= 4) TAKE_BY(4)
    else if (width >= 2) TAKE_BY(2)
    else TAKE_BY(1)
    return 1;
}

typedef struct {
    Bytes source, fill;
    Numbers starts, counts, places, shifts;
    long long width;
    int has_source, has_runs;
} Gather;

typedef struct { const Gather *gather; u8 *out; i64 first, last; } Share; /* its items from `first` go to `out` */
typedef struct { Share *shares; i64 count; int is_streamed; _Atomic i64 next; _Atomic int failed; } Gathering;

static void fill_with(Bytes pattern, u8 *out, i64 size) {
    if (!pattern.size || size <= 0) return;
    memcpy(out, pattern.at, pattern.size);
    for (i64 done = pattern.size; done < size; done *= 2) memcpy(out + done, out, done < size - done ? done : size - done);
}

#define SHIFT_AS(type)                                      \
    for (i64 at = 0; at < size; at += sizeof(type)) {       \
        type item = 0;                                      \
        if (from) memcpy(&item, from + at, sizeof(type));   \
        item += (type)shift;                                \
        memcpy(to + at, &item, sizeof(type));               \
    }

static void copy_shifted(u8 *restrict to, const u8 *restrict from, i64 size, i64 width, i64 shift) {
    if (from && !shift) memcpy(to, from, size);
    else if (width == 8) SHIFT_AS(uint64_t)
    else if (width == 4) SHIFT_AS(uint32_t)
    else SHIFT_AS(u8)
}

static int run_share(const Share *share, int is_streamed) {
    const Gather *g = share->gather;
    i64 width = g->width, runs = g->starts.count, done = share->first, run = 0, height = g->source.size / width;
    if (!g->has_runs)
        return share->last <= runs && take(g->source, width, g->starts.at + done, share->last - done, runs - done, share->out);
    for (i64 high = runs; high - run > 1;) { /* the last run that starts at or before this share */
        i64 middle = run + (high - run) / 2;
        if (g->places.at[middle] <= done) run = middle;
        else high = middle;
    }
    for (; run < runs && g->places.at[run] < share->last; run++) {
        i64 start = g->starts.at[run], count = g->counts.at[run], place = g->places.at[run];
        if (!within(place, count, INT64_MAX) || (g->has_source && !within(start, count, height))) return 0;
        if (run + 2 < runs) __builtin_prefetch((void *)((uintptr_t)g->source.at + (uintptr_t)g->starts.at[run + 2] * width));
        i64 low = place > done ? place : done, high = place + count < share->last ? place + count : share->last;
        if (low >= high) continue;
        if (low > done && !g->fill.size) return 0;
        fill_with(g->fill, share->out + (done - share->first) * width, (low - done) * width);
        u8 *to = share->out + (low - share->first) * width;
        const u8 *from = g->has_source ? g->source.at + (start + low - place) * width : NULL;
        i64 size = (high - low) * width, shift = g->shifts.count ? g->shifts.at[run] : 0, next = run + (run + 1 < runs);
        if (is_streamed && from && !shift && size >= LONG_RUN)
            stream_run(to, from, size, (uintptr_t)g->source.at + (uintptr_t)g->starts.at[next] * width, high - place == count ? NEXT_BYTES : 0);
        else copy_shifted(to, from, size, width, shift);
        done = high;
    }
    fill_with(g->fill, share->out + (done - share->first) * width, (share->last - done) * width);
    return done == share->last || g->fill.size;
}

static void run_gathering(void *task, int seat) {
    Gathering *all = task;
    for (i64 number; (number = all->next++) < all->count;)
        if (!run_share(&all->shares[number], all->is_streamed)) all->failed = 1;
    END_STREAM();
}

static int hold_gather(Held *held, PyObject *facts, Gather *g) {
    PyObject *source, *starts, *counts, *places, *shifts, *fill;
    if (!check(PyTuple_Check(facts)) || !PyArg_ParseTuple(facts, "OLOOOOO", &source, &g->width, &starts, &counts, &places, &shifts, &fill))
        return 0;
    g->has_source = source != Py_None, g->has_runs = counts != Py_None;
    return (!g->has_source || hold(held, source, PyBUF_SIMPLE, &g->source)) && hold_numbers(held, starts, &g->starts) &&
           (!g->has_runs || (hold_numbers(held, counts, &g->counts) && hold_numbers(held, places, &g->places))) &&
           (shifts == Py_None || hold_numbers(held, shifts, &g->shifts)) && hold(held, fill, PyBUF_SIMPLE, &g->fill) &&
           check(g->width > 0 && (!g->fill.size || g->width % g->fill.size == 0) &&
                 (!g->has_runs || (g->counts.count == g->starts.count && g->places.count == g->starts.count)) &&
                 (shifts == Py_None || (g->shifts.count == g->starts.count && (g->width == 1 || g->width == 4 || g->width == 8))));
}

/* Divide a gather's arrays into shares. */
static int hold_outs(Held *held, PyObject *outs, const Gather *g, Gathering *all, i64 *room, i64 *bytes) {
    i64 step = SHARE_BYTES / g->width + 1, first = 0;
    for (i64 number = 0; number < PyTuple_Size(outs); number++) {
        Bytes out;
        if (!hold(held, PyTuple_GetItem(outs, number), PyBUF_WRITABLE, &out) || !check(out.size % g->width == 0)) return 0;
        i64 items = out.size / g->width, needed = all->count + items / step + 1;
        if (needed > *room) {
            Share *more = PyMem_Realloc(all->shares, (*room = 2 * needed) * sizeof(Share));
            if (!more) return !!PyErr_NoMemory();
            all->shares = more;
        }
        for (i64 at = 0; at < items; at += step)
            all->shares[all->count++] = (Share){g, out.at + at * g->width, first + at, first + (at + step < items ? at + step : items)};
        first += items, *bytes += out.size;
    }
    return 1;
}

static PyObject *gather(PyObject *module, PyObject *arguments) {
    PyObject *facts, *outs;
    long long threads;
    Gathering all = {0};
    Held held;
    if (!PyArg_ParseTuple(arguments, "O!O!L", &PyTuple_Type, &facts, &PyTuple_Type, &outs, &threads)) return NULL;
    i64 count = PyTuple_Size(facts), buffers = 6 * count, room = 0, bytes = 0;
    int ok = check(PyTuple_Size(outs) == count);
    for (i64 number = 0; ok && number < count; number++)
        if ((ok = check(PyTuple_Check(PyTuple_GetItem(outs, number))))) buffers += PyTuple_Size(PyTuple_GetItem(outs, number));
    if (!ok || !make_room(&held, buffers)) return NULL;
    Gather *gathers = PyMem_Calloc(count + 1, sizeof(Gather));
    ok = gathers || PyErr_NoMemory();
    for (i64 number = 0; ok && number < count; number++)
        ok = hold_gather(&held, PyTuple_GetItem(facts, number), &gathers[number]) &&
             hold_outs(&held, PyTuple_GetItem(outs, number), &gathers[number], &all, &room, &bytes);
    if (ok) {
        PyThreadState *state = unlock_for(bytes);
        all.is_streamed = bytes >= STREAMED_FROM;
        share(run_gathering, &all, bytes / (4 * SHARE_BYTES) < threads ? bytes / (4 * SHARE_BYTES) : threads);
        lock_again(state);
        check(!all.failed);
    }
    PyMem_Free(gathers), PyMem_Free(all.shares);
    return finish(&held);
}

/* The riffle's two passes. plan/riffle.py describes them. */

static int all_below(Numbers numbers, i64 limit) {
    for (i64 at = 0; at < numbers.count; at++)
        if (!within(numbers.at[at], 1, limit)) return 0;
    return 1;
}

typedef struct { Bytes rows, room; Numbers order, cuts; long long width; _Atomic i64 next; } Piles;

static void run_piles(void *task, int seat) {
    Piles *piles = task;
    i64 size = piles->order.count * piles->width;
    Bytes hand = {piles->room.at + seat * size, size};
    for (i64 number; (number = piles->next++) < piles->cuts.count;) {
        u8 *pile = piles->rows.at + number * size;
        i64 cut = piles->cuts.at[number] * piles->width;
        memcpy(hand.at, pile + cut, size - cut);
        memcpy(hand.at + size - cut, pile, cut);
        take(hand, piles->width, piles->order.at, piles->order.count, piles->order.count, pile);
    }
}

static PyObject *shuffle_piles(PyObject *module, PyObject *arguments) {
    PyObject *rows, *order, *cuts, *room;
    Piles piles = {0};
    Held held;
    if (!PyArg_ParseTuple(arguments, "OLOOO", &rows, &piles.width, &order, &cuts, &room) || !make_room(&held, 4)) return NULL;
    if (hold(&held, rows, PyBUF_WRITABLE, &piles.rows) && hold(&held, room, PyBUF_WRITABLE, &piles.room) &&
        hold_numbers(&held, order, &piles.order) && hold_numbers(&held, cuts, &piles.cuts)) {
        i64 height = piles.order.count;
        if (check(piles.width > 0 && height && piles.room.size / piles.width >= height && all_below(piles.order, height) &&
                  piles.rows.size / piles.width / height >= piles.cuts.count && all_below(piles.cuts, height))) {
            Py_BEGIN_ALLOW_THREADS
            share(run_piles, &piles, piles.room.size / piles.width / height);
            Py_END_ALLOW_THREADS
        }
    }
    return finish(&held);
}

#define PILES 256

#define ROUNDS_AT_ONCE 64

typedef struct { Numbers orders, picks, masks, depths, cuts; Bytes out; _Atomic i64 next; } Deal;

static void run_deal(void *task, int seat) {
    Deal *deal = task;
    i64 height = deal->picks.count;
    for (i64 first; (first = atomic_fetch_add(&deal->next, ROUNDS_AT_ONCE)) < height;)
        for (i64 round = first; round < first + ROUNDS_AT_ONCE && round < height; round++) {
            const i64 *order = deal->orders.at + deal->picks.at[round] * PILES, *cuts = deal->cuts.at;
            i64 mask = deal->masks.at[round], top = deal->depths.at[round], *place = (i64 *)deal->out.at + round * PILES;
            for (int turn = 0; turn < PILES; turn++) {
                i64 pile = order[turn] ^ mask, depth = top + cuts[pile];
                place[turn] = pile * height + (depth >= height ? depth - height : depth);
            }
        }
}

static PyObject *deal(PyObject *module, PyObject *arguments) {
    PyObject *objects[6];
    long long threads;
    Deal deal = {0};
    Numbers places;
    Held held;
    if (!PyArg_ParseTuple(arguments, "OOOOOOL", objects, objects + 1, objects + 2, objects + 3, objects + 4, objects + 5, &threads) ||
        !make_room(&held, 7))
        return NULL;
    if (hold_numbers(&held, objects[0], &deal.orders) && hold_numbers(&held, objects[1], &deal.picks) &&
        hold_numbers(&held, objects[2], &deal.masks) && hold_numbers(&held, objects[3], &deal.depths) &&
        hold_numbers(&held, objects[4], &deal.cuts) && hold_numbers(&held, objects[5], &places) &&
        hold(&held, objects[5], PyBUF_WRITABLE, &deal.out)) {
        i64 height = deal.picks.count;
        if (check(deal.masks.count == height && deal.depths.count == height && places.count / PILES >= height &&
                  deal.cuts.count == PILES && all_below(deal.orders, PILES) && all_below(deal.picks, deal.orders.count / PILES) &&
                  all_below(deal.masks, PILES) && all_below(deal.depths, height) && all_below(deal.cuts, height))) {
            Py_BEGIN_ALLOW_THREADS
            share(run_deal, &deal, height / (8 * ROUNDS_AT_ONCE) < threads ? height / (8 * ROUNDS_AT_ONCE) : threads);
            Py_END_ALLOW_THREADS
        }
    }
    return finish(&held);
}

static PyMethodDef functions[] = {
    {"plan_rows", plan_rows, METH_VARARGS, NULL},
    {"read_rows", read_rows, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"shuffle_piles", shuffle_piles, METH_VARARGS, NULL},
    {"deal", deal, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    prepare_crc();
    return PyModule_Create(&definition);
}
