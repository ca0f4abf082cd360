// Working memory, recycled between calls so that a training step allocates nothing.
#pragma once

#include <memory>

#include "layout.h"

namespace ctfast {

// At least `count` floats, aligned to a cache line and holding whatever their last user left.
class Buffer {
 public:
  explicit Buffer(Index count);
  Buffer(Buffer&&) = default;
  ~Buffer();

  float* data() const { return block_.data.get(); }

  // Hands the idle buffers back to the system.
  static void release();

  struct Free {
    void operator()(float* data) const;
  };
  struct Block {
    std::unique_ptr<float, Free> data;
    Index capacity = 0;
  };

 private:
  Block block_;
};

}  // namespace ctfast
