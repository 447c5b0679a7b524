// Inline PTX names every register. These spell out the first n sums, as text and as operands.
#pragma once

// clang-format off
#define QUIRE_LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QUIRE_LIST_16 QUIRE_LIST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QUIRE_LIST_24 QUIRE_LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define QUIRE_LIST_32 QUIRE_LIST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define QUIRE_LIST_40 QUIRE_LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define QUIRE_LIST_48 QUIRE_LIST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define QUIRE_LIST_56 QUIRE_LIST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define QUIRE_LIST_64 QUIRE_LIST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define QUIRE_LIST_72 QUIRE_LIST_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define QUIRE_LIST_80 QUIRE_LIST_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define QUIRE_LIST_88 QUIRE_LIST_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define QUIRE_LIST_96 QUIRE_LIST_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define QUIRE_LIST_104 QUIRE_LIST_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define QUIRE_LIST_112 QUIRE_LIST_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define QUIRE_LIST_120 QUIRE_LIST_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define QUIRE_LIST_128 QUIRE_LIST_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define QUIRE_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define QUIRE_SUMS_8 QUIRE_EIGHT(0)
#define QUIRE_SUMS_16 QUIRE_SUMS_8, QUIRE_EIGHT(8)
#define QUIRE_SUMS_24 QUIRE_SUMS_16, QUIRE_EIGHT(16)
#define QUIRE_SUMS_32 QUIRE_SUMS_24, QUIRE_EIGHT(24)
#define QUIRE_SUMS_40 QUIRE_SUMS_32, QUIRE_EIGHT(32)
#define QUIRE_SUMS_48 QUIRE_SUMS_40, QUIRE_EIGHT(40)
#define QUIRE_SUMS_56 QUIRE_SUMS_48, QUIRE_EIGHT(48)
#define QUIRE_SUMS_64 QUIRE_SUMS_56, QUIRE_EIGHT(56)
#define QUIRE_SUMS_72 QUIRE_SUMS_64, QUIRE_EIGHT(64)
#define QUIRE_SUMS_80 QUIRE_SUMS_72, QUIRE_EIGHT(72)
#define QUIRE_SUMS_88 QUIRE_SUMS_80, QUIRE_EIGHT(80)
#define QUIRE_SUMS_96 QUIRE_SUMS_88, QUIRE_EIGHT(88)
#define QUIRE_SUMS_104 QUIRE_SUMS_96, QUIRE_EIGHT(96)
#define QUIRE_SUMS_112 QUIRE_SUMS_104, QUIRE_EIGHT(104)
#define QUIRE_SUMS_120 QUIRE_SUMS_112, QUIRE_EIGHT(112)
#define QUIRE_SUMS_128 QUIRE_SUMS_120, QUIRE_EIGHT(120)
// clang-format on
