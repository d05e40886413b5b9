// The position of a thread in its block, and how it loads and stores its elements.
//
// The constants in capitals come from a `Tuning`. A block takes a band of ACROSS rows, and ALONG of
// its threads share each row. The threads of a row that are in one warp form a team, which
// exchanges values by shuffles. A thread makes LOADS loads before it computes. In each load it gets
// ITEMS consecutive steps, and its team gets TEAM * ITEMS consecutive steps.

constexpr int ACROSS = THREADS / ALONG;
constexpr int SPACING = CONTIGUOUS ? 1 : ACROSS < 32 ? ACROSS : 32;
constexpr int TEAM = ALONG < 32 / SPACING ? ALONG : 32 / SPACING;
constexpr int TEAMS = ALONG / TEAM;
constexpr int TEAM_STEPS = LOADS * TEAM * ITEMS;
constexpr bool IS_UNROLLED = LOADS * ITEMS > 1;

// Neighbouring threads take whatever is adjacent in memory: steps if CONTIGUOUS, or else rows.
__device__ inline int along() { return CONTIGUOUS ? threadIdx.x % ALONG : threadIdx.x / ACROSS; }
__device__ inline int across() { return CONTIGUOUS ? threadIdx.x / ALONG : threadIdx.x % ACROSS; }
__device__ inline int member() { return along() % TEAM; }
__device__ inline int team() { return along() / TEAM; }

// The first step of this thread in a load, counted from the first of its team.
__device__ inline int offset_in(int load) { return (load * TEAM + member()) * ITEMS; }

__device__ inline int clamped(long long value, long long limit) {
  return value < 0 ? 0 : value < limit ? value : limit;
}

template <class T> struct Words {
  static constexpr int size = (sizeof(T) + 3) / 4;
  unsigned words[size];

  __device__ static Words of(const T& value) {
    Words result = {};
    memcpy(result.words, &value, sizeof(T));
    return result;
  }
  __device__ T value() const {
    T result;
    memcpy(&result, words, sizeof(T));
    return result;
  }
};

// The `value` of the member of this team whose number is `source`. The whole warp must call it.
template <class T> __device__ inline T from_member(const T& value, int source) {
  if (TEAM == 1) return value;
  auto packed = Words<T>::of(value);
  const int lane = threadIdx.x % 32 + (source - member()) * SPACING;
#pragma unroll
  for (auto& word : packed.words) word = __shfl_sync(0xffffffff, word, lane);
  return packed.value();
}

// Steps of one row of an array. If PACKED they are adjacent and aligned, and move as one vector.
template <class T, bool PACKED> struct Line {
  struct alignas(sizeof(T) * ITEMS < 16 ? sizeof(T) * ITEMS : 16) Pack { T items[ITEMS]; };
  static constexpr long long size = sizeof(T);
  char* first;
  long long stride;

  __device__ long long pitch() const { return !PACKED ? stride : REVERSE ? -size : size; }
  __device__ char* at(long long step) const { return first + step * pitch(); }
  __device__ Pack* pack_at(long long step) const { return (Pack*)at(REVERSE ? step + ITEMS - 1 : step); }
  __device__ static int in_pack(int i) { return REVERSE ? ITEMS - 1 - i : i; }

  // If there is a second pass, stores and last reads (`is_last`) are marked as streaming. That
  // leaves the cache to the rows which the second pass is about to read.
  template <class Item>
  __device__ void load(long long step, int count, Item (&items)[ITEMS], T Item::*field, bool is_last) const {
    if (PACKED && count >= ITEMS) {
      Pack pack;
      if constexpr (sizeof(Pack) == 16 && HAS_SECOND_PASS)
        pack = is_last ? bit_cast<Pack>(__ldcs((const uint4*)pack_at(step))) : *pack_at(step);
      else
        pack = *pack_at(step);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) items[i].*field = pack.items[in_pack(i)];
    } else {
      const char* address = at(step);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i, address += pitch()) items[i].*field = i < count ? *(const T*)address : T();
    }
  }

  template <class Item>
  __device__ void store(long long step, int count, const Item (&items)[ITEMS], T Item::*field) const {
    if (PACKED && count >= ITEMS) {
      Pack pack;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) pack.items[in_pack(i)] = items[i].*field;
      if constexpr (sizeof(Pack) == 16 && HAS_SECOND_PASS)
        __stcs((uint4*)pack_at(step), bit_cast<uint4>(pack));
      else
        *pack_at(step) = pack;
    } else {
      char* address = at(step);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i, address += pitch())
        if (i < count) *(T*)address = items[i].*field;
    }
  }
};
