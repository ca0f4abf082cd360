// The pool behind Buffer.
#include "buffers.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

namespace ctfast {
namespace {

constexpr std::align_val_t kCacheLine{64};

// A sanitizer sees an overrun only at the end of an allocation, so it gets exact, fresh ones.
#ifdef CTFAST_SANITIZE
constexpr bool kRecycle = false;
#else
constexpr bool kRecycle = true;
#endif

std::mutex mutex;
std::vector<Buffer::Block> idle;  // by rising capacity

}  // namespace

void Buffer::Free::operator()(float* data) const { ::operator delete(data, kCacheLine); }

Buffer::Buffer(Index count) {
  {
    std::scoped_lock lock(mutex);
    auto fit = std::ranges::lower_bound(idle, count, {}, &Block::capacity);
    if (fit != idle.end()) {
      block_ = std::move(*fit);
      idle.erase(fit);
      return;
    }
    // The new block replaces an idle one, so the pool never outgrows what was in use at once.
    if (!idle.empty()) idle.pop_back();
  }
  block_.capacity = kRecycle ? count + count / 8 : count;
  block_.data.reset(
      static_cast<float*>(::operator new(block_.capacity * sizeof(float), kCacheLine)));
}

Buffer::~Buffer() {
  if (!kRecycle || !block_.data) return;
  std::scoped_lock lock(mutex);
  auto place = std::ranges::lower_bound(idle, block_.capacity, {}, &Block::capacity);
  idle.insert(place, std::move(block_));
}

void Buffer::release() {
  std::scoped_lock lock(mutex);
  idle.clear();
}

}  // namespace ctfast
