// Vectorised loads and stores. A pack is consecutive elements, moved 16 bytes per instruction.

template <class Item, int COUNT>
struct alignas(COUNT * sizeof(Item) < 16 ? COUNT * sizeof(Item) : 16) Pack {
    Item items[COUNT];
};

// The last pack of a tensor may reach into the 64 spare bytes that follow every buffer.
template <int COUNT, class Item> __device__ inline Pack<Item, COUNT> load(const Item* from) {
    return *reinterpret_cast<const Pack<Item, COUNT>*>(from);
}

// Stores the first min(left, COUNT) items.
template <int COUNT, class Item>
__device__ inline void store(Item* to, unsigned left, const Pack<Item, COUNT>& pack) {
    if (left >= COUNT) {
        *reinterpret_cast<Pack<Item, COUNT>*>(to) = pack;
        return;
    }
#pragma unroll
    for (int lane = 0; lane < COUNT; ++lane)
        if (lane < left) to[lane] = pack.items[lane];
}
