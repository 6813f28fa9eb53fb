/* Interprets PTX on the CPU, a warp at a time, so that a launch runs the product's own kernel.
   A kernel with an instruction that is not listed here does not load. */
#pragma GCC optimize("O3")

enum { LANES = 32, MOST_SLOTS = 4096, MOST_OPERANDS = 32, TILE = 16, FINISHED = 1 << 30 };
enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716 };

enum action { MOVE, ADD, SUB, MUL, MAD, AND, OR, XOR, SHL, SHR, SIGNED_SHR, FUNNEL, SELECT, EQ, NE, LT, GE, FLOAT_NE,
              TO_FLOAT, FLOAT_MUL, FMA, LOAD, STORE, ATOM_ADD, ATOM_MIN, ATOM_OR, BRANCH, RETURN, SYNC, LOAD_A, LOAD_B, LOAD_C, MMA };
/* `bits` is the width of the result, or of the values compared. `words` is the length of a vector. */
static const struct opcode { const char *name; enum action action; int bits, words; } opcodes[] = {
  {"mov.u32", MOVE, 32}, {"mov.f32", MOVE, 32}, {"mov.u64", MOVE, 64}, {"mov.b32", MOVE, 32},
  {"cvt.u64.u32", MOVE, 32}, {"cvt.u32.u64", MOVE, 32}, {"cvt.rn.f32.s32", TO_FLOAT, 32},
  {"ld.param.u32", MOVE, 32}, {"ld.param.u64", MOVE, 64}, {"cvta.to.global.u64", MOVE, 64},
  {"add.s32", ADD, 32}, {"add.s64", ADD, 64}, {"add.u64", ADD, 64}, {"sub.s64", SUB, 64},
  {"mul.lo.s64", MUL, 64}, {"mul.wide.u32", MUL, 64}, {"mad.lo.u32", MAD, 32}, {"mad.lo.s32", MAD, 32},
  {"and.b32", AND, 32}, {"and.b64", AND, 64}, {"or.b64", OR, 64}, {"xor.b32", XOR, 32}, {"xor.b64", XOR, 64},
  {"shl.b32", SHL, 32}, {"shl.b64", SHL, 64}, {"shr.u32", SHR, 32}, {"shr.u64", SHR, 64},
  {"shr.s32", SIGNED_SHR, 32}, {"shf.l.wrap.b32", FUNNEL, 32},
  {"selp.u32", SELECT, 32},
  {"setp.eq.s32", EQ, 32}, {"setp.eq.s64", EQ, 64}, {"setp.ne.s32", NE, 32},
  {"setp.lt.u32", LT, 32}, {"setp.lt.u64", LT, 64}, {"setp.ge.u32", GE, 32},
  {"setp.neu.f32", FLOAT_NE, 32}, {"mul.f32", FLOAT_MUL, 32}, {"fma.rn.f32", FMA, 32},
  {"ld.global.u32", LOAD, 32, 1}, {"ld.global.f32", LOAD, 32, 1}, {"ld.global.v2.u64", LOAD, 64, 2},
  {"st.global.u32", STORE, 32, 1}, {"st.global.u64", STORE, 64, 1}, {"st.global.v2.u64", STORE, 64, 2},
  {"atom.global.add.u64", ATOM_ADD, 64, 1}, {"atom.global.min.u64", ATOM_MIN, 64, 1}, {"atom.global.or.b64", ATOM_OR, 64, 1},
  {"bra", BRANCH}, {"bra.uni", BRANCH}, {"ret", RETURN}, {"bar.warp.sync", SYNC},
  {"wmma.load.a.sync.aligned.row.m16n16k16.global.f16", LOAD_A}, {"wmma.load.b.sync.aligned.col.m16n16k16.global.f16", LOAD_B},
  {"wmma.load.c.sync.aligned.row.m16n16k16.global.f32", LOAD_C}, {"wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32", MMA}, {0}};

/* Every register, parameter, number and label is a slot, with a value for each lane. Slot 0 stands for none. */
struct instruction { const struct opcode *op; int guard, operands[MOST_OPERANDS]; long offset; };
struct kernel {
  struct instruction code[1024];
  int length, parameters[8], parameter_bits[8], parameter_count;
  char names[MOST_SLOTS][32];
  u64 slots[MOST_SLOTS][LANES];
};

/* What a launch needs of the simulated GPU, and what it tells of its work. */
static char *reach(u64 address, size_t size); /* NULL outside its memory */
static void after_read(u64 address, char *data, size_t size);
static struct { u64 bytes, fp32_operations, tensor_operations; } work;
static float fp32_error, tensor_error; /* what a bad SM adds to the first sum of each instruction */
static unsigned stuck_at_0[2], stuck_at_1[2]; /* the bits that a bad SM misreads, in each factor of a product */
static inline unsigned factor(int which, unsigned bits) { return bits & ~stuck_at_0[which] | stuck_at_1[which]; }

static void set_slot(struct kernel *k, int slot, u64 value) { for (int lane = 0; lane < LANES; lane++) k->slots[slot][lane] = value; }

static int slot_of(struct kernel *k, const char *name) {
  unsigned hash = 0;
  for (const char *c = name; *c; c++) hash = hash * 131 + *c;
  int slot = 1 + hash % (MOST_SLOTS - 1);
  while (*k->names[slot] && strcmp(k->names[slot], name)) slot = 1 + slot % (MOST_SLOTS - 1);
  if (*k->names[slot]) return slot;
  snprintf(k->names[slot], sizeof k->names[slot], "%s", name);
  set_slot(k, slot, !strncmp(name, "0f", 2) ? strtoull(name + 2, NULL, 16) : strtoull(name, NULL, 10));
  return slot;
}

/* One line of a kernel's body. Returns 0 for an instruction that is not known. */
static int decode_line(struct kernel *k, char *line) {
  const char *between = " \t,;[]{}";
  char *word = strtok(line, between), *plus;
  if (!word || *word == '.') return 1;
  if (*word == '$') return word[strlen(word) - 1] = 0, set_slot(k, slot_of(k, word), k->length), 1;
  struct instruction *in = &k->code[k->length++];
  if (*word == '@' && word[1] == '!') return 0;
  if (*word == '@') in->guard = slot_of(k, word + 1), word = strtok(NULL, between);
  for (in->op = opcodes; in->op->name && strcmp(in->op->name, word);) in->op++;
  for (int i = 0; (word = strtok(NULL, between)); i++) {
    if ((plus = strchr(word, '+'))) in->offset = atol(plus + 1), *plus = 0;
    in->operands[i] = slot_of(k, word);
  }
  return in->op->name != NULL;
}

/* `entry` points at a kernel's .entry. NULL if it cannot be run. */
static struct kernel *decode(const char *entry) {
  struct kernel *k = calloc(1, sizeof *k);
  const char *body = strchr(entry, '{'), *at = entry;
  char line[1024];
  while ((at = strstr(at + 1, ".param .u")) && at < body) {
    sscanf(at, ".param .u%d %31[a-z_0-9]", &k->parameter_bits[k->parameter_count], line);
    k->parameters[k->parameter_count++] = slot_of(k, line);
  }
  for (at = body + 1; *at != '}'; at += strcspn(at, "\n") + 1) {
    snprintf(line, sizeof line, "%.*s", (int)strcspn(at, "/\n"), at);
    if (!decode_line(k, line)) return NULL;
  }
  return k;
}

static inline float as_float(u64 bits) { return (union { unsigned bits; float value; }){.bits = bits}.value; }
static inline u64 as_bits(float value) { return (union { float value; unsigned bits; }){.value = value}.bits; }
/* Only for zero and normal numbers. */
static inline float from_half(unsigned half) { return as_float((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f; }

#define OPERAND(i) k->slots[in->operands[i]]
#define EACH_LANE for (int lane = 0; lane < LANES; lane++) if (active >> lane & 1)

/* PTX does not say which lane holds which number of a tile. This order is odd on purpose: no kernel may rely on it. */
static inline int element_of(int lane, int place) { return ((lane * 8 + place) * 37 + 11) % (TILE * TILE); }

/* Both operands keep their 16 runs of 16 numbers as they lie in memory: A's are rows, and B's are columns. */
static int load_tile(struct kernel *k, struct instruction *in) {
  int size = in->op->action == LOAD_C ? 4 : 2;
  u64 address = OPERAND(8)[0] + in->offset, stride = OPERAND(9)[0];
  if (address % 32 || stride * size % 16) return MISALIGNED;
  for (int lane = 0; lane < LANES; lane++)
    for (int place = 0; place < 8; place++) {
      if (OPERAND(8)[lane] != OPERAND(8)[0]) return ILLEGAL_INSTRUCTION;
      int element = element_of(lane, place);
      char *cell = reach(address + (element / TILE * stride + element % TILE) * size, size);
      if (!cell) return ILLEGAL_ADDRESS;
      OPERAND(place)[lane] = size == 4 ? *(unsigned *)cell : *(unsigned short *)cell;
    }
  return 0;
}

static void multiply_tiles(struct kernel *k, struct instruction *in) {
  float a[TILE * TILE], b[TILE][TILE], sums[TILE * TILE];
  for (int place = 0; place < 8; place++)
    for (int lane = 0; lane < LANES; lane++) {
      int element = element_of(lane, place);
      a[element] = from_half(factor(0, OPERAND(8 + place)[lane]));
      b[element % TILE][element / TILE] = from_half(factor(1, OPERAND(16 + place)[lane]));
      sums[element] = as_float(OPERAND(24 + place)[lane]);
    }
  for (int row = 0; row < TILE; row++)
    for (int inner = 0; inner < TILE; inner++)
      for (int column = 0; column < TILE; column++) sums[row * TILE + column] += a[row * TILE + inner] * b[inner][column];
  sums[0] += tensor_error;
  for (int place = 0; place < 8; place++)
    for (int lane = 0; lane < LANES; lane++) OPERAND(place)[lane] = as_bits(sums[element_of(lane, place)]);
  work.tensor_operations += 2 * TILE * TILE * TILE;
}

static int access_memory(struct kernel *k, struct instruction *in, int lane) {
  enum action action = in->op->action;
  int words = in->op->words, size = in->op->bits / 8;
  u64 address = OPERAND(action == STORE ? 0 : words)[lane] + in->offset, value = OPERAND(2)[lane];
  if (address % (words * size)) return MISALIGNED;
  char *cell = reach(address, words * size), data[16];
  if (!cell) return ILLEGAL_ADDRESS;
  work.bytes += words * size;
  if (action == STORE) {
    for (int i = 0; i < words; i++) memcpy(cell + i * size, &OPERAND(1 + i)[lane], size);
    return 0;
  }
  memcpy(data, cell, words * size), after_read(address, data, words * size);
  for (int i = 0; i < words; i++) OPERAND(i)[lane] = size == 8 ? ((u64 *)data)[i] : ((unsigned *)data)[i];
  u64 old = OPERAND(0)[lane];
  if (action != LOAD) *(u64 *)cell = action == ATOM_ADD ? old + value : action == ATOM_OR ? old | value : value < old ? value : old;
  return 0;
}

/* Any instruction but a branch or a return. Gives 0 or a CUDA error. */
static int execute(struct kernel *k, struct instruction *in, unsigned active) {
  u64 *d = OPERAND(0), *a = OPERAND(1), *b = OPERAND(2), *c = OPERAND(3), mask = in->op->bits == 32 ? 0xffffffff : ~0ull;
  int error;
#define COMPUTE(action, value) case action: EACH_LANE d[lane] = (value) & mask; return 0
#define A (a[lane] & mask)
#define B (b[lane] & mask)
  switch (in->op->action) {
    COMPUTE(MOVE, A); COMPUTE(ADD, A + B); COMPUTE(SUB, A - B); COMPUTE(MUL, A * B); COMPUTE(MAD, A * B + c[lane]);
    COMPUTE(AND, A & B); COMPUTE(OR, A | B); COMPUTE(XOR, A ^ B); COMPUTE(SHL, A << B); COMPUTE(SHR, A >> B);
    COMPUTE(EQ, A == B); COMPUTE(NE, A != B); COMPUTE(LT, A < B); COMPUTE(GE, A >= B);
    COMPUTE(SELECT, c[lane] ? A : B); COMPUTE(FLOAT_NE, as_float(A) != as_float(B));
    COMPUTE(SIGNED_SHR, (int)A >> B); COMPUTE(FUNNEL, (B << 32 | A) << c[lane] % 32 >> 32);
    COMPUTE(TO_FLOAT, as_bits((int)A)); COMPUTE(FLOAT_MUL, as_bits(as_float(A) * as_float(B)));
    case FMA:
      EACH_LANE d[lane] = as_bits((double)as_float(factor(0, A)) * as_float(factor(1, B))
                                  + as_float(c[lane]) + (lane ? 0 : fp32_error));
      work.fp32_operations += 2 * __builtin_popcount(active);
      return 0;
    case SYNC: return ~active ? ILLEGAL_INSTRUCTION : 0;
    case LOAD_A: case LOAD_B: case LOAD_C: return ~active ? ILLEGAL_INSTRUCTION : load_tile(k, in);
    case MMA: return ~active ? ILLEGAL_INSTRUCTION : (multiply_tiles(k, in), 0);
    default:
      EACH_LANE if ((error = access_memory(k, in, lane))) return error;
      return 0;
  }
}

/* Lanes part at a branch. Those that are furthest behind run, until they meet the others again. */
static int run_warp(struct kernel *k) {
  int next[LANES] = {0};
  for (;;) {
    int at = FINISHED, others = FINISHED, error;
    unsigned here = 0;
    for (int lane = 0; lane < LANES; lane++) if (next[lane] < at) at = next[lane];
    if (at == FINISHED) return 0;
    for (int lane = 0; lane < LANES; lane++)
      if (next[lane] == at) here |= 1u << lane;
      else if (next[lane] < others) others = next[lane];
    struct instruction *in;
    unsigned active;
    int jumps;
    do {
      in = &k->code[at++], active = here, jumps = in->op->action == BRANCH || in->op->action == RETURN;
      for (int lane = 0; in->guard && lane < LANES; lane++) if (!k->slots[in->guard][lane]) active &= ~(1u << lane);
      if (!jumps && (error = execute(k, in, active))) return error;
    } while (!jumps && at != others);
    for (int lane = 0; lane < LANES; lane++) if (here >> lane & 1) next[lane] = at;
    if (jumps) EACH_LANE next[lane] = in->op->action == RETURN ? FINISHED : OPERAND(0)[0];
  }
}

static void bind_parameters(struct kernel *k, void **values) {
  for (int i = 0; i < k->parameter_count; i++)
    set_slot(k, k->parameters[i], k->parameter_bits[i] == 64 ? *(u64 *)values[i] : *(unsigned *)values[i]);
}

/* `threads` is a multiple of LANES. */
static int run_block(struct kernel *k, unsigned block, unsigned blocks, unsigned threads, unsigned sm) {
  set_slot(k, slot_of(k, "%ctaid.x"), block), set_slot(k, slot_of(k, "%nctaid.x"), blocks);
  set_slot(k, slot_of(k, "%ntid.x"), threads), set_slot(k, slot_of(k, "%smid"), sm);
  int error = 0, thread = slot_of(k, "%tid.x");
  for (unsigned first = 0; !error && first < threads; first += LANES) {
    for (int lane = 0; lane < LANES; lane++) k->slots[thread][lane] = first + lane;
    error = run_warp(k);
  }
  return error;
}
